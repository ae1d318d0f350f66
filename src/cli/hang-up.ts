import { addon } from '../datapath/bpf/addon.ts';

const STDOUT = 1;
const CHECK_MS = 250;

/**
 * Aborts on a signal, after `limitMs`, or when nothing is left to read the output. Without the last,
 * a command that has nothing to print would never find out, and would run for ever.
 */
export function untilStopped(limitMs = Infinity): AbortSignal {
  const stopping = new AbortController();
  const deadline = performance.now() + limitMs;
  for (const name of ['SIGINT', 'SIGTERM']) process.once(name, () => stopping.abort());
  setInterval(() => {
    if (addon.isHungUp(STDOUT) || performance.now() > deadline) stopping.abort();
  }, CHECK_MS).unref();
  return stopping.signal;
}
