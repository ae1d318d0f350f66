import { Counter, Gauge, type Registry } from 'prom-client';
import { type Counts, TABLES } from './plan/entries.ts';
import { REASONS } from './notices.ts';
import type { Reconciler } from './reconciler.ts';

export function registerTableMetrics(
  registry: Registry,
  reconciler: Reconciler,
  limit: number,
): void {
  const registers = [registry];
  const byTable = (read: () => Counts) =>
    function collect(this: Counter | Gauge): void {
      const counts = read();
      this.reset();
      for (const table of TABLES) this.inc({ table }, counts[table]);
    };

  new Gauge({
    name: 'holdfast_table_entries',
    help: 'Entries in each Service table',
    labelNames: ['table'],
    registers,
    collect: byTable(() => reconciler.ownership.usedByServices()),
  });
  new Gauge({
    name: 'holdfast_table_limit_entries',
    help: 'The most entries that a Service table may grow to',
    registers,
  }).set(limit);
  new Counter({
    name: 'holdfast_table_writes_total',
    help: 'Entries of the Service tables written or deleted',
    labelNames: ['table'],
    registers,
    collect: byTable(() => reconciler.programmer.writes),
  });
  new Gauge({
    name: 'holdfast_services_with_warnings',
    help: 'Services that are not served as they ask to be',
    labelNames: ['reason'],
    registers,
    collect() {
      for (const reason of REASONS)
        this.set({ reason }, reconciler.notices.servicesWith(reason).length);
    },
  });
}
