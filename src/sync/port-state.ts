// A port as the kernel has it, put together from the cache's entries.
import type { Scope } from '../model/endpoints.ts';
import type { Backend, PortId } from '../model/proxied-port.ts';
import type { Cidr } from '../net/cidr.ts';
import type { MapCache } from './map-cache.ts';
import { isWhole, type PortRecord } from './plan/entries.ts';

export interface PortState {
  readonly internalLocal: boolean;
  readonly externalLocal: boolean;
  /** Undefined if any source may use the load balancer frontends. */
  readonly sourceRanges: readonly Cidr[] | undefined;
  readonly backends: Readonly<Record<Scope, readonly Backend[]>>;
}

/** A copy, which later writes do not change. */
export function portStateOf(cache: MapCache, id: PortId): PortState | undefined {
  const { record, ranges } = cache.port(id) ?? {};
  if (!isWhole(record)) return undefined;
  return {
    internalLocal: record.internalLocal,
    externalLocal: record.externalLocal,
    sourceRanges: record.guarded
      ? [...(ranges?.values() ?? [])].map(({ range }) => range)
      : undefined,
    backends: {
      Cluster: backendsOf(cache, id, record, 'Cluster'),
      Local: backendsOf(cache, id, record, 'Local'),
    },
  };
}

/** The backends that a new connection may get, from the port's own slots or from its schedule's. */
export function backendsOf(
  cache: MapCache,
  id: PortId,
  record: PortRecord,
  scope: Scope,
): Backend[] {
  const schedule = record.balancing?.[scope];
  const slots = schedule ? cache.port(schedule.id)?.Cluster : cache.port(id)?.[scope];
  const count = scope === 'Cluster' ? record.clusterCount : record.localCount;
  return (slots ?? [])
    .slice(0, count)
    .filter((slot) => isWhole(slot))
    .map((slot) => (slot.port ? slot : { ...slot, port: schedule?.targetPort ?? 0 }));
}
