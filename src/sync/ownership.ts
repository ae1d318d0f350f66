import { Budget, withinHeldRoom } from './plan/capacity.ts';
import type { Counts, Table } from './plan/entries.ts';
import type { MapCache } from './map-cache.ts';
import { Claims } from '../model/claims.ts';
import type { Locality } from '../model/endpoints.ts';
import { familiesOf, formatDestination } from '../model/frontends.ts';
import {
  type PortId,
  portIdOf,
  type ProxiedPort,
  proxiedPort,
  proxiedPortsOf,
  schedulesOf,
  type Surroundings,
} from '../model/proxied-port.ts';
import { Roster } from '../model/roster.ts';
import { leavesSomeOut } from '../model/schedule.ts';
import type { ObjectKey, Service } from '../kube/objects.ts';
import type { ClusterStore } from '../kube/store.ts';

/** A unit of work: a Service to bring up to date, or a port id that may belong to none. */
export type Subject = ObjectKey | PortId;

/** Subjects that are modelled together and written by one plan. */
export class Draft {
  readonly subjects = new Set<Subject>();
  readonly changes = new Map<PortId, ProxiedPort | undefined>();
  /** Services that do not fit, each with the table that it would overflow. */
  readonly refused = new Map<ObjectKey, Table>();
  /** Services with more endpoints than a schedule has room for. */
  readonly crowded = new Set<ObjectKey>();
  readonly rosters = new Map<ObjectKey, Roster>();
  readonly budget: Budget;

  constructor(budget: Budget) {
    this.budget = budget;
  }
}

export interface OwnershipOptions {
  readonly store: ClusterStore;
  readonly cache: MapCache;
  readonly here: () => Locality;
  /** The most entries that one table may hold. */
  readonly limit: number;
  /** Ports of the agent's own, under a key that no Service can have. They always fit. */
  readonly builtIn: readonly ProxiedPort[];
}

/** Knows which Service each port, schedule and frontend belongs to, and drafts changes from that. */
export class Ownership {
  readonly claims = new Claims();
  readonly #options: OwnershipOptions;
  readonly #portsOf = new Map<ObjectKey, readonly PortId[]>();
  /** A draft takes a Service's roster, and gives it back only if all of it reaches the kernel. */
  readonly #rosters = new Map<ObjectKey, Roster>();
  readonly #ownerOf = new Map<PortId, ObjectKey>();

  constructor(options: OwnershipOptions) {
    this.#options = options;
  }

  ownerOf(id: PortId): ObjectKey | undefined {
    return this.#ownerOf.get(id);
  }

  hasPorts(key: ObjectKey): boolean {
    return this.#portsOf.has(key);
  }

  /** Entries in each table, without those of the agent's own ports. */
  usedByServices(): Counts {
    const { cache, builtIn } = this.#options;
    const used = { ...cache.used };
    for (const { table } of builtIn.flatMap(({ id }) => cache.entriesOf(id))) used[table]--;
    return used;
  }

  surroundingsOf(key: ObjectKey): Surroundings {
    const { store, here } = this.#options;
    return { slices: store.slicesOf(key), here: here(), claims: this.claims };
  }

  newDraft(): Draft {
    const { cache, limit } = this.#options;
    return new Draft(new Budget(cache, this.usedByServices(), limit));
  }

  /** Also adds whoever inherits one of the subject's frontends, so that it passes in one write. */
  add(draft: Draft, subject: Subject): void {
    if (draft.subjects.has(subject)) return;
    draft.subjects.add(subject);

    let ids: readonly PortId[];
    if (typeof subject === 'string') {
      ids = this.#addService(draft, subject);
    } else {
      const owner = this.#ownerOf.get(subject);
      if (owner !== undefined) {
        this.add(draft, owner);
        return;
      }
      draft.changes.set(subject, undefined);
      ids = [subject];
    }
    for (const id of ids) {
      for (const frontend of this.#options.cache.port(id)?.frontends ?? []) {
        const [heir] = this.claims.on(formatDestination(frontend));
        if (heir) this.add(draft, heir.service.key);
      }
    }
  }

  /** Forgets the ports and schedules that a draft has removed, once all of it is in the kernel. */
  settle({ subjects, changes, rosters }: Draft): void {
    for (const [key, roster] of rosters) this.#rosters.set(key, roster);
    const wanted = new Set([...changes.values()].flatMap((port) => (port ? idsOf(port) : [])));
    for (const key of subjects) {
      if (typeof key !== 'string') continue;
      const kept = this.#portsOf.get(key)?.filter((id) => wanted.has(id)) ?? [];
      if (kept.length > 0) this.#portsOf.set(key, kept.slice());
      else this.#portsOf.delete(key);
    }
    for (const id of changes.keys()) if (!wanted.has(id)) this.#ownerOf.delete(id);
  }

  #addService(draft: Draft, key: ObjectKey): PortId[] {
    const old = this.#portsOf.get(key) ?? [];
    const ports = this.#admit(draft, key, old);
    for (const id of old) draft.changes.set(id, undefined);
    for (const port of ports) {
      draft.changes.set(port.id, port);
      for (const id of idsOf(port)) this.#ownerOf.set(id, key);
      if (schedulesOf(port).some(leavesSomeOut)) draft.crowded.add(key);
    }
    // Owned from before the first write, so that a plan that fails half way leaks nothing.
    const ids = [...new Set([...old, ...ports.flatMap(idsOf)])];
    if (ids.length > 0) this.#portsOf.set(key, ids);
    return ids;
  }

  #admit(draft: Draft, key: ObjectKey, old: readonly PortId[]): ProxiedPort[] {
    const known = this.#rosters.get(key);
    this.#rosters.delete(key);
    const service = this.#options.store.services.get(key);
    if (!service) return this.#options.builtIn.filter((port) => port.service === key);

    const around = this.surroundingsOf(key);
    const amendments = known?.advance(service, around);
    const verdict = draft.budget.admit(old, amendments ?? proxiedPortsOf(service, around));
    if (typeof verdict === 'string') {
      draft.refused.set(key, verdict);
      return this.#withoutGrowth(service);
    }
    const roster = amendments ? known : Roster.of(service, around);
    if (roster) draft.rosters.set(key, roster);
    return verdict;
  }

  #withoutGrowth(service: Service): ProxiedPort[] {
    const { cache } = this.#options;
    const around = this.surroundingsOf(service.key);
    return familiesOf(service).flatMap((family) =>
      service.ports
        .filter((port) => cache.port(portIdOf(service.key, port, family)))
        .flatMap((port) => withinHeldRoom(cache, proxiedPort(service, port, family, around)) ?? []),
    );
  }
}

function idsOf(port: ProxiedPort): PortId[] {
  return [port.id, ...schedulesOf(port).map(({ id }) => id)];
}
