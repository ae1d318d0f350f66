import { setFlagsFromString } from 'node:v8';

/**
 * V8 would optimise code that runs only during the start, and its compilers take 10 MiB to do so.
 * The loops of a large cluster still reach these counts.
 */
const CALLS_BEFORE = { maglev: 30_000, 'maglev-osr': 30_000, osr: 30_000, turbofan: 60_000 };

/** Call it before the agent's modules load, which alone would grow the young generation to 8 MiB. */
export function tuneV8(): void {
  // Left alone, the young generation grows to 48 MiB during the first list and never shrinks.
  setFlagsFromString('--semi-space-growth-factor=1');
  // And the old one may grow to four times what is live, which a burst of changes soon fills.
  setFlagsFromString('--heap-growing-percent=20');
  // Node 20 has no such flags.
  if (Number.parseInt(process.versions.node) < 22) return;
  for (const [tier, calls] of Object.entries(CALLS_BEFORE))
    setFlagsFromString(`--invocation-count-for-${tier}=${calls}`);
}
