/**
 * A timeout that doubles each time it expires, so that a server which is only slow is not cut off
 * again and again. A success resets it.
 */
export class AdaptiveTimeout {
  readonly #minMs: number;
  readonly #maxMs: number;
  #ms: number;

  constructor(minMs: number, maxMs: number) {
    this.#minMs = minMs;
    this.#maxMs = maxMs;
    this.#ms = minMs;
  }

  get ms(): number {
    return this.#ms;
  }

  increase(): void {
    this.#ms = Math.min(2 * this.#ms, this.#maxMs);
  }

  reset(): void {
    this.#ms = this.#minMs;
  }
}
