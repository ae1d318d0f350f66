// When a node may go back to BPF NAT. Times are in milliseconds, on any one clock.

/** Longer than a firewall takes to reload. */
export const HOLD_MS = 30_000;
/** After a reboot, the CNI and its policies can take minutes to come back. */
export const START_HOLD_MS = 300_000;
const LONGEST_HOLD_MS = 3_600_000;

/** Netfilter NAT is chosen at once, and given up only when nothing has needed it for a while. */
export class Hysteresis {
  #holdMs = HOLD_MS;
  #state: 'free' | 'needed' | { readonly until: number };

  /** `heldUntil` keeps the choice of an earlier run. */
  constructor(heldUntil?: number) {
    this.#state = heldUntil === undefined ? 'free' : { until: heldUntil };
  }

  wantsNetfilter(isNeeded: boolean, now: number): boolean {
    if (isNeeded) {
      this.#state = 'needed';
    } else if (this.#state === 'needed') {
      this.#state = { until: now + this.#holdMs };
    } else if (this.#state !== 'free' && now >= this.#state.until) {
      this.#state = 'free';
      // Backoff, for a node whose reasons come and go with its pods.
      this.#holdMs = Math.min(2 * this.#holdMs, LONGEST_HOLD_MS);
    }
    return this.#state !== 'free';
  }
}
