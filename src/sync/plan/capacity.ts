import { type Scope, SCOPES } from '../../model/endpoints.ts';
import { type PortId, type ProxiedPort, schedulesOf } from '../../model/proxied-port.ts';
import { isAmendment } from '../../model/roster.ts';
import { type Schedule, scheduleOf } from '../../model/schedule.ts';
import { formatDestination } from '../../model/frontends.ts';
import type { ClusterStore } from '../../kube/store.ts';
import {
  type Counts,
  isWhole,
  noEntries,
  schedulesNamedBy,
  type Table,
  TABLES,
} from './entries.ts';
import type { Held, MapCache } from '../map-cache.ts';
import type { Batch } from './plan.ts';
import { pageCountOf } from './schedules.ts';
import { sizeOf } from './sets.ts';

/** Shares out the room that is left in the tables among the Services of one plan. */
export class Budget {
  readonly #cache: MapCache;
  readonly #limit: number;
  #used: Counts;

  /** `limit` bounds each table's entries at rest. While a plan runs, old and new stand together. */
  constructor(cache: MapCache, used: Counts, limit: number) {
    this.#cache = cache;
    this.#limit = limit;
    this.#used = used;
  }

  /**
   * Takes all of a Service's new ports in exchange for its old ones, or else names the table that
   * would overflow. A change that adds nothing to a table always fits there.
   */
  admit(old: readonly PortId[], wanted: Iterable<ProxiedPort>): ProxiedPort[] | Table {
    const used = { ...this.#used };
    const released = new Set<PortId>();
    const release = (id: PortId): void => {
      const held = this.#cache.port(id);
      if (!held || released.has(id)) return;
      released.add(id);
      subtract(used, held);
      schedulesNamedBy(held.record).forEach(release);
    };
    old.forEach(release);

    const ports: ProxiedPort[] = [];
    const counted = new Set<bigint>();
    for (const port of wanted) {
      release(port.id);
      const held = this.#cache.port(port.id);
      used.names++;
      used.ports++;
      used.services += port.frontends.length;
      for (const scope of SCOPES) {
        if (!port.schedules?.[scope]) used.backends += sizeOf(port, scope, held);
      }
      for (const schedule of schedulesOf(port)) {
        if (counted.has(schedule.id)) continue;
        counted.add(schedule.id);
        release(schedule.id);
        used.backends += schedule.slots.length;
        used.schedules += pageCountOf(schedule);
      }
      used.members += port.members.length;
      if (isAmendment(port))
        used.members += (held?.members?.size ?? 0) - port.replaces.members.length;
      used.source_ranges += port.sourceRanges?.length ?? 0;
      const full = TABLES.find((table) => used[table] > Math.max(this.#limit, this.#used[table]));
      if (full) return full;
      ports.push(port);
    }
    this.#used = used;
    return ports;
  }
}

function subtract(used: Counts, held: Held): void {
  const others = {
    names: Number(held.name !== undefined),
    ports: Number(held.record !== undefined),
    services: held.frontends.length,
    members: held.members?.size ?? 0,
    source_ranges: held.ranges?.size ?? 0,
    schedules: held.pages?.size ?? 0,
  };
  let slots = held.size;
  for (const [table, count] of Object.entries(others) as [Table, number][]) {
    used[table] -= count;
    slots -= count;
  }
  used.backends -= slots;
}

/**
 * Cuts a port down to the room that it already has, so that a Service that may not grow still
 * leaves its dead endpoints behind. Undefined if it has none.
 */
export function withinHeldRoom(cache: MapCache, wanted: ProxiedPort): ProxiedPort | undefined {
  const held = cache.port(wanted.id);
  if (!held || !isWhole(held.record)) return undefined;

  // One slot is always granted: a Service that has endpoints must not be left with none.
  const backends = {
    Cluster: wanted.backends.Cluster.slice(0, Math.max(1, held.record.clusterCount)),
    Local: wanted.backends.Local.slice(0, Math.max(1, held.record.localCount)),
  };
  // Ports share the room of a schedule, so a set that has one keeps one, and a plain set stays plain.
  const { balancing } = held.record;
  const scheduleFor = (scope: Scope): Schedule | undefined =>
    balancing?.[scope] && backends[scope].length > 0
      ? scheduleOf(wanted.service, balancing.algorithm, backends[scope])
      : undefined;
  const kept = new Set([...backends.Cluster, ...backends.Local].map(({ address }) => address));
  const destinations = new Set(held.frontends.map(formatDestination));
  return {
    ...wanted,
    algorithm: balancing?.algorithm ?? 'random',
    schedules: { Cluster: scheduleFor('Cluster'), Local: scheduleFor('Local') },
    backends,
    members: wanted.members.filter(({ address }) => kept.has(address)),
    frontends: wanted.frontends.filter((frontend) => destinations.has(formatDestination(frontend))),
    sourceRanges: wanted.sourceRanges?.slice(0, held.ranges?.size ?? 0),
  };
}

/** The most entries that each table holds at any point of a plan. */
export function peakOf(cache: MapCache, plan: readonly Batch[]): Counts {
  const added = noEntries();
  for (const { table, deletes, entries } of plan) {
    if (deletes) continue;
    for (const entry of entries) if (cache.contentAt(entry) === undefined) added[table]++;
  }
  for (const table of TABLES) added[table] += cache.used[table];
  return added;
}

/** About what a whole cluster needs, so that a cold start grows the tables once and not by steps. */
export function estimateFor(store: ClusterStore, limit: number): Counts {
  const need = noEntries();
  for (const service of store.services.values()) {
    const families = service.clusterIPs.length;
    const addresses = families + service.externalIPs.length + service.loadBalancerIPs.length;
    const endpoints = store
      .slicesOf(service.key)
      .reduce((sum, slice) => sum + slice.endpoints.length, 0);
    for (const { protocol, nodePort } of service.ports) {
      need.names += families;
      need.ports += families;
      need.services += addresses + (nodePort === 0 ? 0 : families);
      need.backends += endpoints;
      if (protocol === 'UDP' || service.affinitySeconds > 0) need.members += endpoints;
    }
  }
  for (const table of TABLES) need[table] = Math.min(need[table], limit);
  return need;
}
