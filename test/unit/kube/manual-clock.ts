import { setImmediate as nextTurn } from 'node:timers/promises';
import type { Clock } from '../../../src/kube/clock.ts';

/** Time that passes only when a test says so, and chance that repeats. */
export class ManualClock implements Clock {
  readonly #timers = new Set<{ at: number; callback: () => void }>();
  #now = 0;
  #seed = 1;

  now() {
    return this.#now;
  }

  after(ms: number, callback: () => void) {
    const timer = { at: this.#now + ms, callback };
    this.#timers.add(timer);
    return () => void this.#timers.delete(timer);
  }

  random() {
    this.#seed = (this.#seed * 48271) % 0x7fffffff;
    return this.#seed / 0x7fffffff;
  }

  /** Runs the timers that fall due, in order, letting promises settle around each. */
  async advance(ms: number) {
    const end = this.#now + ms;
    for (;;) {
      await nextTurn();
      const [next] = [...this.#timers].sort((a, b) => a.at - b.at);
      if (!next || next.at > end) break;
      this.#timers.delete(next);
      this.#now = Math.max(this.#now, next.at);
      next.callback();
    }
    this.#now = end;
  }
}
