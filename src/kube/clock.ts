/** Time and chance, injected so that tests can steer both. */
export interface Clock {
  /** Milliseconds that never go backwards. */
  now(): number;
  /** Calls back once, later. Returns a function that cancels the call. */
  after(ms: number, callback: () => void): () => void;
  /** From 0 up to 1. */
  random(): number;
}

export const systemClock: Clock = {
  now: () => performance.now(),
  after(ms, callback) {
    // After a stall, timers run before sockets are read. Wait one more turn of the event loop,
    // so that an answer which came in time is not taken for silence.
    let turn: NodeJS.Immediate | undefined;
    const timer = setTimeout(() => (turn = setImmediate(callback)), ms);
    return () => {
      clearTimeout(timer);
      clearImmediate(turn);
    };
  },
  random: Math.random,
};

/** Resolves after `ms`, or as soon as `signal` is aborted. */
export function sleep(clock: Clock, ms: number, signal: AbortSignal): Promise<void> {
  if (signal.aborted) return Promise.resolve();
  return new Promise((resolve) => {
    const wake = (): void => {
      cancel();
      signal.removeEventListener('abort', wake);
      resolve();
    };
    const cancel = clock.after(ms, wake);
    signal.addEventListener('abort', wake);
  });
}

/** A random time from half of `ms` up to `ms`, so that nodes do not act in step. */
export function jitter(clock: Clock, ms: number): number {
  return (ms * (1 + clock.random())) / 2;
}
