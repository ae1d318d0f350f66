import type { Clock } from '../clock.ts';
import { StatusError } from './errors.ts';

interface BackoffPolicy {
  readonly initialMs: number;
  readonly maxMs: number;
  /** The delay starts again from `initialMs` after this long without a failure. */
  readonly resetAfterMs: number;
}

/** For a server that answers, and so works for each request. The numbers are client-go's. */
export const ERROR_BACKOFF: BackoffPolicy = {
  initialMs: 800,
  maxMs: 30_000,
  resetAfterMs: 120_000,
};
/** A refused connection costs the server nothing, so its return is noticed within 2 s. */
export const RECONNECT_BACKOFF: BackoffPolicy = {
  initialMs: 50,
  maxMs: 1000,
  resetAfterMs: 10_000,
};
/** For requests that nothing waits for: audits, and counting the nodes. */
export const BACKGROUND_BACKOFF: BackoffPolicy = {
  initialMs: 30_000,
  maxMs: 600_000,
  resetAfterMs: 1_800_000,
};

/** Exponential backoff. Jitter makes each delay up to twice as long. */
export class Backoff {
  readonly #clock: Clock;
  readonly #policy: BackoffPolicy;
  #baseMs = 0;
  #failedAt = -Infinity;

  constructor(clock: Clock, policy: BackoffPolicy) {
    this.#clock = clock;
    this.#policy = policy;
  }

  /** How long to wait after this failure. Never less than its `Retry-After`. */
  next(error?: unknown): number {
    const { initialMs, maxMs, resetAfterMs } = this.#policy;
    const now = this.#clock.now();
    const isFirst = now - this.#failedAt > resetAfterMs;
    this.#failedAt = now;
    this.#baseMs = isFirst ? initialMs : Math.min(2 * this.#baseMs, maxMs);
    const askedMs = error instanceof StatusError ? error.retryAfterMs : 0;
    return Math.max(this.#baseMs, askedMs) * (1 + this.#clock.random());
  }
}
