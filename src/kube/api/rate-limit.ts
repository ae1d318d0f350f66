import { type Clock, sleep } from '../clock.ts';

/** A token bucket. Callers are served in the order in which they ask. */
export class RateLimit {
  readonly #clock: Clock;
  readonly #intervalMs: number;
  readonly #burstMs: number;
  #paidUntil = -Infinity;

  /** A rate of zero or less means no limit. */
  constructor(clock: Clock, perSecond: number, burst: number) {
    this.#clock = clock;
    this.#intervalMs = perSecond > 0 ? 1000 / perSecond : 0;
    this.#burstMs = this.#intervalMs * burst;
  }

  async take(signal: AbortSignal): Promise<void> {
    const now = this.#clock.now();
    this.#paidUntil = Math.max(this.#paidUntil, now) + this.#intervalMs;
    const waitMs = this.#paidUntil - this.#burstMs - now;
    if (waitMs > 0) await sleep(this.#clock, waitMs, signal);
  }
}
