import { setImmediate as nextTurn } from 'node:timers/promises';
import { peakOf } from './plan/capacity.ts';
import { type Counts, noEntries, TABLES } from './plan/entries.ts';
import type { MapCache } from './map-cache.ts';
import { type Batch, type Changes, planWrites } from './plan/plan.ts';
import type { ServiceTables } from './writers/tables.ts';

const WRITES_PER_TURN = 4096;

/** Carries out plans, and keeps the cache true whether or not they succeed. */
export class Programmer {
  /** Entries written or deleted since the agent started. */
  readonly writes: Counts = noEntries();
  readonly #tables: ServiceTables;
  readonly #cache: MapCache;

  constructor(tables: ServiceTables, cache: MapCache) {
    this.#tables = tables;
    this.#cache = cache;
  }

  get totalWrites(): number {
    return TABLES.reduce((sum, table) => sum + this.writes[table], 0);
  }

  async reserve(need: Counts): Promise<void> {
    if (!this.#fits(need)) await this.#tables.grow(need);
  }

  async apply(changes: Changes): Promise<void> {
    for (;;) {
      const plan = planWrites(this.#cache, changes);
      const peak = peakOf(this.#cache, plan);
      if (this.#fits(peak)) return this.#carryOut(plan, changes);
      // An audit may correct the cache while the tables grow, so the plan is made again.
      await this.#tables.grow(peak);
    }
  }

  /** Every prefix of a plan is a valid table, so a long one can pause for the event loop anywhere. */
  async #carryOut(plan: readonly Batch[], changes: Changes): Promise<void> {
    let sincePause = 0;
    let paused = false;
    for (const batch of plan) {
      for (let start = 0; start < batch.entries.length; start += WRITES_PER_TURN) {
        if (sincePause >= WRITES_PER_TURN) {
          await nextTurn();
          sincePause = 0;
          paused = true;
        }
        const entries = batch.entries.slice(start, start + WRITES_PER_TURN);
        this.#write({ ...batch, entries });
        sincePause += entries.length;
      }
    }
    // During a pause an audit may have found drift, which only a full comparison would repair.
    if (!paused) for (const id of changes.keys()) this.#cache.settle(id);
  }

  #fits(need: Counts): boolean {
    const capacity = this.#tables.capacity();
    return TABLES.every((table) => need[table] <= capacity[table]);
  }

  #write(batch: Batch): void {
    try {
      this.#tables.write(batch);
    } catch (error) {
      for (const entry of batch.entries) this.#cache.set(this.#tables.read(entry));
      throw error;
    }
    for (const entry of batch.entries) this.#cache.set(entry);
    this.writes[batch.table] += batch.entries.length;
  }
}
