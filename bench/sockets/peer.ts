// Runs peer.c.
import type { Host } from '../../test/lab/index.ts';
import type { Target } from '../../test/lab/traffic/types.ts';
import { compile } from '../measure.ts';

export const PEER_PORT = 9000;
const TRIALS = 4;
/** The first few are spent opening the windows. */
const STREAM_TRIALS = 16;

export type Mode = 'round-trip' | 'stream' | 'connect' | 'exchange' | 'http' | 'query';

async function command(
  mode: string,
  { address, port }: Omit<Target, 'protocol'>,
  last: string,
): Promise<string[]> {
  return [await compile('sockets/peer.c'), mode, address, String(port), last];
}

export async function serve(host: Host, letter = 'a'): Promise<void> {
  const server = host.spawn(
    await command('serve', { address: host.address.IPv4, port: PEER_PORT }, letter),
  );
  await server.waitForOutput(/ready/);
}

/** Nanoseconds for one operation, in the best trial. */
export async function bestTime(host: Host, mode: Mode, target: Target): Promise<number> {
  const trials = mode === 'stream' ? STREAM_TRIALS : TRIALS;
  const times = await host.run(await command(mode, target, String(trials)));
  return Math.min(...times.trim().split('\n').map(Number));
}

/**
 * Milliseconds from the start of `act` until the server with this letter answers at the target, or
 * undefined if that takes longer than the cap.
 */
export async function timeToAnswer(
  host: Host,
  target: Target,
  letter: string,
  capSeconds: number,
  act: () => unknown,
): Promise<number | undefined> {
  const waiter = host.spawn(await command('await', target, letter));
  await waiter.waitForOutput(/ready/, { intervalMs: 2 });
  const start = process.hrtime.bigint();
  const cap = setTimeout(() => void waiter.kill(), 1000 * capSeconds);
  await act();
  const { signal } = await waiter.exited();
  clearTimeout(cap);
  if (signal) return undefined;

  const answered = BigInt(/answered at (\d+)/.exec(waiter.output())?.[1] ?? 0);
  if (answered < start) throw new Error(`no answer followed the change: ${waiter.output()}`);
  return Number(answered - start) / 1e6;
}
