import { Counter, type Registry } from 'prom-client';
import { TABLES } from './plan/entries.ts';
import type { MapCache } from './map-cache.ts';
import { log } from '../log.ts';
import { audit, type Drift, paced } from './audit.ts';
import type { Reconciler } from './reconciler.ts';
import type { ServiceTables } from './writers/tables.ts';

const SERVICES_NAMED = 10;

interface DriftRepairOptions {
  readonly tables: ServiceTables;
  readonly cache: MapCache;
  readonly reconciler: Reconciler;
  readonly registry: Registry;
}

/** Audits the tables for as long as the agent runs, and has whatever it finds repaired. */
export class DriftRepair {
  /** Entries found changed from outside since the agent started. */
  found = 0;
  readonly #options: DriftRepairOptions;
  readonly #repairs: Counter;

  constructor(options: DriftRepairOptions) {
    this.#options = options;
    this.#repairs = new Counter({
      name: 'holdfast_table_repairs_total',
      help: 'Entries of the Service tables that were found deleted, altered or added from outside',
      labelNames: ['table'],
      registers: [options.registry],
    });
    for (const table of TABLES) this.#repairs.inc({ table }, 0);
  }

  async run(signal: AbortSignal): Promise<void> {
    while (!signal.aborted) await paced(this.#pass(), (drift) => this.#repair(drift), signal);
  }

  async *#pass(): AsyncGenerator<Drift[]> {
    const { tables, cache, reconciler } = this.#options;
    if (!reconciler.hasSynced || !reconciler.mayWrite) return;
    try {
      reconciler.healthChecks.restoreNotes();
      yield* audit(tables, cache);
    } catch (err) {
      log.info({ err }, 'An audit was cut short, as happens when a table grows; starting another');
    }
  }

  #repair(drifts: readonly Drift[]): void {
    if (drifts.length === 0) return;
    const { reconciler } = this.#options;
    const services = new Set<string>();
    for (const { table, ids } of drifts) {
      this.#repairs.inc({ table });
      for (const id of ids) {
        reconciler.enqueue(id);
        const owner = reconciler.builder.ownership.ownerOf(id);
        if (owner !== undefined && services.size < SERVICES_NAMED) services.add(owner);
      }
    }
    this.found += drifts.length;
    const changes = new Set(drifts.map(({ kind, table }) => `${kind} in ${table}`));
    log.warn(
      { entries: drifts.length, changes: [...changes], services: [...services] },
      'Repairing map entries that were changed from outside',
    );
  }
}
