import { Counter, type Registry } from 'prom-client';
import type { Tables } from '../maps/table.ts';
import { Names } from './names.ts';
import { readTotals, type Usages } from './traffic.ts';

const MEASURES = ['connections', 'packets', 'bytes', 'moves'] as const;
type Sums = Record<(typeof MEASURES)[number], number>;

/** Four series for each Service port that has carried traffic through this node. */
export function registerServiceMetrics(tables: Tables, registry: Registry): void {
  const totals = new MonotonicTotals(tables);
  for (const measure of MEASURES) {
    new Counter({
      name: `holdfast_service_${measure}_total`,
      help: `The ${measure} of each Service port that took the packet path on this node`,
      labelNames: ['service', 'port'],
      registers: [registry],
      async collect() {
        const sums = await totals.read();
        const names = new Names(tables);
        this.reset();
        for (const [id, sum] of sums) {
          const name = names.of(id);
          if (name) this.inc(name, sum[measure]);
          else sums.delete(id);
        }
      },
    });
  }
}

/** The kernel forgets idle backends, so a plain sum could fall. This adds up the increases instead. */
class MonotonicTotals {
  readonly #tables: Tables;
  readonly #sums = new Map<bigint, Sums>();
  #previous: Usages = new Map();
  #reading: Promise<Map<bigint, Sums>> | undefined;

  constructor(tables: Tables) {
    this.#tables = tables;
  }

  /** The counters of one scrape share one reading. */
  read(): Promise<Map<bigint, Sums>> {
    return (this.#reading ??= this.#update().finally(() => (this.#reading = undefined)));
  }

  async #update(): Promise<Map<bigint, Sums>> {
    const usages = await readTotals(this.#tables);
    for (const [key, usage] of usages) {
      const sum = this.#sums.get(usage.id) ?? { connections: 0, packets: 0, bytes: 0, moves: 0 };
      for (const measure of MEASURES) {
        const before = this.#previous.get(key)?.[measure] ?? 0;
        sum[measure] += usage[measure] - (before <= usage[measure] ? before : 0);
      }
      this.#sums.set(usage.id, sum);
    }
    this.#previous = usages;
    return this.#sums;
  }
}
