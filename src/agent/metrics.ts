import { Counter, Gauge, type Registry } from 'prom-client';
import { type Counts, TABLES } from '../datapath/plan/entries.ts';
import type { Mirror } from '../datapath/plan/mirror.ts';
import { REASONS } from './notices.ts';
import type { Reconciler } from './reconciler.ts';

interface Measured {
  readonly reconciler: Reconciler;
  readonly mirror: Mirror;
  readonly limit: number;
}

export function registerTableMetrics(
  registry: Registry,
  { reconciler, mirror, limit }: Measured,
): void {
  const registers = [registry];
  const byTable = (counts: Readonly<Counts>) =>
    function collect(this: Counter | Gauge): void {
      this.reset();
      for (const table of TABLES) this.inc({ table }, counts[table]);
    };

  new Gauge({
    name: 'holdfast_table_entries',
    help: 'Entries in each Service table',
    labelNames: ['table'],
    registers,
    collect: byTable(mirror.used),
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
    collect: byTable(reconciler.programmer.writes),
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
