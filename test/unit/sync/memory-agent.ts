// A reconciler over tables in memory.
import { once } from 'node:events';
import { setImmediate as nextTurn } from 'node:timers/promises';
import { adopt } from '../../../src/sync/audit.ts';
import { Reconciler, type ReconcilerOptions } from '../../../src/sync/reconciler.ts';
import { log } from '../../../src/log.ts';
import type { ClusterEvent } from '../../../src/kube/source.ts';
import { ClusterStore } from '../../../src/kube/store.ts';
import { type Cluster, HERE } from './fixtures.ts';
import { MemoryTables } from './memory-tables.ts';

log.level = 'silent';

export async function startAgent(
  tables = new MemoryTables(),
  options: Partial<ReconcilerOptions> = {},
) {
  const store = new ClusterStore();
  const cache = await adopt(tables);
  const events: ClusterEvent[] = [];
  const syncs = { finished: 0 };
  const reconciler = new Reconciler({
    store,
    cache,
    tables,
    here: () => HERE,
    limit: 1000,
    builtIn: [],
    acceptsSnapshot: false,
    report: (event) => events.push(event),
    syncStarted: () => () => syncs.finished++,
    ...options,
  });
  const load = ({ services, slices }: Cluster) => {
    store.services.replace(new Map(services.map((each) => [each.key, each])));
    store.slices.replace(new Map(slices.map((each) => [each.key, each])));
  };
  /** Waits for the next sync and for any that follow straight on. */
  const settled = async () => {
    // Retries run on timers that do not keep a process alive.
    const alive = setInterval(() => undefined, 1000);
    await once(reconciler, 'synced');
    while (reconciler.isSyncing) await nextTurn();
    clearInterval(alive);
  };
  const serve = (cluster: Cluster) => {
    load(cluster);
    store.completeness = 'complete';
    reconciler.revisit('default/none');
    return settled();
  };
  return { tables, store, cache, events, syncs, reconciler, load, settled, serve };
}
