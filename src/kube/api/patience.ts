/**
 * How much silence to put up with. It doubles each time it runs out, so that a server which is
 * only slow is not cut off again and again, and shrinks back when a request succeeds.
 */
export class Patience {
  readonly #leastMs: number;
  readonly #mostMs: number;
  #ms: number;

  constructor(leastMs: number, mostMs: number) {
    this.#leastMs = leastMs;
    this.#mostMs = mostMs;
    this.#ms = leastMs;
  }

  get ms(): number {
    return this.#ms;
  }

  ranOut(): void {
    this.#ms = Math.min(2 * this.#ms, this.#mostMs);
  }

  sufficed(): void {
    this.#ms = this.#leastMs;
  }
}
