// The write path over tables in memory.
import { once } from 'node:events';
import { setImmediate as nextTurn } from 'node:timers/promises';
import { Registry } from 'prom-client';
import { adopt } from '../../../src/sync/audit.ts';
import { Sync, type SyncOptions } from '../../../src/sync/sync.ts';
import { log } from '../../../src/log.ts';
import type { ClusterEvent } from '../../../src/kube/source.ts';
import { ClusterStore } from '../../../src/kube/store.ts';
import { type Cluster, HERE } from './fixtures.ts';
import { MemoryTables } from './memory-tables.ts';

log.level = 'silent';

export function memoryNotes() {
  const notes = new Map<string, string>();
  return {
    names: () => [...notes.keys()],
    read: (name: string) => JSON.parse(notes.get(name) ?? 'null'),
    write: (name: string, content: unknown) =>
      void (content === undefined ? notes.delete(name) : notes.set(name, JSON.stringify(content))),
  };
}

export async function startAgent(tables = new MemoryTables(), options: Partial<SyncOptions> = {}) {
  const store = new ClusterStore();
  store.node = { ...HERE, name: HERE.nodeName, podCIDRs: [], eligible: true };
  const cache = await adopt(tables);
  const events: ClusterEvent[] = [];
  const { reconciler, desired, view } = new Sync({
    store,
    cache,
    tables,
    config: { ...HERE, nodeIP: undefined },
    registry: new Registry(),
    notes: memoryNotes(),
    limit: 1000,
    builtIn: [],
    adopted: false,
    report: (event) => events.push(event),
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
    reconciler.enqueue('default/none');
    return settled();
  };
  return { tables, store, cache, events, reconciler, desired, view, load, settled, serve };
}
