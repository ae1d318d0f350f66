import { setFlagsFromString } from 'node:v8';

/** Call it before the agent's modules load, which alone would grow the young generation to 8 MiB. */
export function limitHeapGrowth(): void {
  // Left alone, the young generation grows to 48 MiB during the first list and never shrinks.
  setFlagsFromString('--semi-space-growth-factor=1');
  // And the old one may grow to four times what is live, which a burst of changes soon fills.
  setFlagsFromString('--heap-growing-percent=20');
}
