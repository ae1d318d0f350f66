import { Counter, Gauge, type Registry } from 'prom-client';
import { FAMILIES, familyOf } from '../net/address.ts';
import type { MapCache } from './map-cache.ts';
import { type Counts, isWhole, TABLES } from './plan/entries.ts';
import { REASONS } from './warnings.ts';
import type { Reconciler } from './reconciler.ts';

export function registerTableMetrics(
  registry: Registry,
  reconciler: Reconciler,
  cache: MapCache,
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
    collect: byTable(() => reconciler.builder.usedByServices()),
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
    collect: byTable(() => reconciler.executor.writes),
  });
  new Gauge({
    name: 'holdfast_services_with_warnings',
    help: 'Services that are not served as they ask to be',
    labelNames: ['reason'],
    registers,
    collect() {
      for (const reason of REASONS)
        this.set({ reason }, reconciler.warnings.servicesWith(reason).length);
    },
  });
  new Gauge({
    name: 'kubeproxy_sync_proxy_rules_no_local_endpoints_total',
    help: 'Service ports with the traffic policy Local whose endpoints are all on other nodes',
    labelNames: ['ip_family', 'traffic_policy'],
    registers,
    collect() {
      for (const family of FAMILIES) {
        for (const policy of ['internal', 'external']) this.labels(family, policy).set(0);
      }
      for (const { record, frontends } of cache.ports()) {
        if (!isWhole(record) || record.clusterCount === 0 || record.localCount > 0) continue;
        const family = frontends[0] && familyOf(frontends[0].address);
        if (family && record.internalLocal) this.labels(family, 'internal').inc();
        if (family && record.externalLocal) this.labels(family, 'external').inc();
      }
    },
  });
}
