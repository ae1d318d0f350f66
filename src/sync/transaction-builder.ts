import type { ObjectKey, Service, ServicePort } from '../kube/objects.ts';
import { familiesOf } from '../model/frontends.ts';
import {
  entriesPerPort,
  type PortId,
  portIdOf,
  type ProxiedPort,
  proxiedPort,
  proxiedPortsOf,
  schedulesOf,
} from '../model/proxied-port.ts';
import { type Family, familyOf } from '../net/address.ts';
import type { DesiredState } from './desired.ts';
import type { MapCache } from './map-cache.ts';
import { Ownership } from './ownership.ts';
import { Admission, withoutGrowth } from './plan/capacity.ts';
import { type Counts, TABLES } from './plan/entries.ts';
import { ServiceResult } from './service-result.ts';
import { Transaction, type WorkItem } from './transaction.ts';

/** A Service with more entries than this is written a few ports at a time. */
const MAX_SERVICE_ENTRIES = 4096;
/** Computing this many places of a schedule's table takes as long as planning one entry. */
const PLACES_PER_ENTRY = 32;

export interface BuilderOptions {
  readonly desired: DesiredState;
  readonly cache: MapCache;
  /** The most entries that one table may hold. */
  readonly limit: number;
  /** The agent's own ports, under a key that no Service can have. They always fit. */
  readonly builtIn: readonly ProxiedPort[];
}

/** Runs the model on Services, and puts the ports that it returns into transactions. */
export class TransactionBuilder {
  readonly ownership = new Ownership();
  /** The entries granted to each large Service that is still being written. */
  readonly reserved = new Map<ObjectKey, Counts>();
  readonly #options: BuilderOptions;

  constructor(options: BuilderOptions) {
    this.#options = options;
  }

  /** Entries in each table, without those of the agent's own ports. */
  usedByServices(): Counts {
    const { cache, builtIn } = this.#options;
    const used = { ...cache.used };
    for (const { table } of builtIn.flatMap(({ id }) => cache.entriesOf(id))) used[table]--;
    return used;
  }

  begin(): Transaction {
    return new Transaction(this.#usedOrReserved());
  }

  admission(key: ObjectKey, used = this.#usedOrReserved()): Admission {
    const { cache, limit } = this.#options;
    return new Admission(cache, used, limit, this.ownership.idsOf(key));
  }

  add(transaction: Transaction, item: WorkItem): void {
    const owned = typeof item === 'string' ? item : (this.ownership.ownerOf(item) ?? item);
    if (transaction.items.has(owned)) return;
    transaction.size++;
    if (typeof owned !== 'string') {
      transaction.items.add(owned);
      this.remove(transaction, owned);
    } else if (this.#isLarge(owned)) transaction.tooLarge.add(owned);
    else this.#addService(transaction, owned);
  }

  /** Adds one port of the Service, cut down to the entries that it has if the Service does not fit. */
  addPort(
    transaction: Transaction,
    result: ServiceResult,
    port: ServicePort,
    family: Family,
  ): void {
    const { desired, cache } = this.#options;
    const { key, service, overflow } = result;
    if (!service) return;
    transaction.size++;
    if (overflow && !cache.port(portIdOf(key, port, family))) {
      result.lacksFrontends = true;
      return;
    }
    const wanted = proxiedPort(service, port, family, desired.contextOf(key));
    const allowed = overflow ? withoutGrowth(cache, wanted) : wanted;
    if (allowed?.frontends.length !== wanted.frontends.length) result.lacksFrontends = true;
    if (!allowed) return;
    result.add(allowed);
    this.#put(transaction, allowed);
  }

  /** A schedule stays for as long as some port uses it. */
  remove(transaction: Transaction, id: PortId): void {
    if (transaction.changes.has(id)) return;
    transaction.changes.set(id, undefined);
    transaction.size += this.#options.cache.port(id)?.size ?? 1;
  }

  /** Adds each port that takes over a frontend from a changed port, so that it moves in one write. */
  finish(transaction: Transaction): void {
    const { desired, cache } = this.#options;
    // The loop also visits the changes that it adds.
    for (const [id, wanted] of transaction.changes) {
      for (const frontend of cache.port(id)?.frontends ?? []) {
        const claim = desired.claims.winnerOf(frontend);
        if (!claim || desired.service(claim.service.key) !== claim.service) continue;
        const { service, port } = claim;
        const isSame =
          wanted?.service === service.key &&
          wanted.name === port.name &&
          wanted.protocol === port.protocol;
        if (isSame || transaction.items.has(service.key)) continue;
        const family = familyOf(frontend.address);
        if (!this.#isLarge(service.key)) this.#addService(transaction, service.key);
        else if (!transaction.changes.get(portIdOf(service.key, port, family))) {
          this.#put(
            transaction,
            proxiedPort(service, port, family, desired.contextOf(service.key)),
          );
        }
      }
    }
  }

  #usedOrReserved(): Counts {
    const used = this.usedByServices();
    for (const [key, granted] of this.reserved) {
      const others = this.admission(key, used).used;
      for (const table of TABLES) {
        used[table] = Math.max(used[table], others[table] + granted[table]);
      }
    }
    return used;
  }

  /** Whether it has several ports, and needs or holds more entries than one transaction takes. */
  #isLarge(key: ObjectKey): boolean {
    const { desired, cache } = this.#options;
    const ids = this.ownership.idsOf(key);
    const cached = ids.reduce((sum, id) => sum + (cache.port(id)?.size ?? 0), 0);
    if (ids.length > 1 && cached > MAX_SERVICE_ENTRIES) return true;
    const service = desired.service(key);
    if (!service) return false;
    const ports = service.ports.length * service.clusterIPs.length;
    const each = entriesPerPort(service, desired.store.slicesOf(key));
    return ports > 1 && ports * each > MAX_SERVICE_ENTRIES;
  }

  #addService(transaction: Transaction, key: ObjectKey): void {
    const { desired, builtIn } = this.#options;
    const service = desired.service(key);
    const admission = this.admission(key, transaction.used);
    const ports: ProxiedPort[] = [];
    for (const port of service ? proxiedPortsOf(service, desired.contextOf(key)) : []) {
      if (!admission.add(port)) break;
      ports.push(port);
    }

    const result = new ServiceResult(key, service, admission.overflow);
    if (service && admission.overflow) {
      for (const [port, family] of portsOf(service))
        this.addPort(transaction, result, port, family);
    } else {
      if (service) transaction.used = admission.used;
      else ports.push(...builtIn.filter((port) => port.service === key));
      for (const port of ports) {
        result.add(port);
        this.#put(transaction, port);
      }
    }
    for (const id of this.ownership.idsOf(key)) this.remove(transaction, id);
    transaction.items.add(key);
    transaction.results.push(result);
  }

  #put(transaction: Transaction, port: ProxiedPort): void {
    transaction.changes.set(port.id, port);
    transaction.size += sizeOf(port);
    this.ownership.own(port.service, port.id);
    for (const { id, length } of schedulesOf(port)) {
      this.ownership.own(port.service, id);
      if (!transaction.schedules.has(id)) transaction.size += length / PLACES_PER_ENTRY;
      transaction.schedules.add(id);
    }
  }
}

export function portsOf(service: Service): [port: ServicePort, family: Family][] {
  return familiesOf(service).flatMap((family) =>
    service.ports.map((port): [ServicePort, Family] => [port, family]),
  );
}

export function sizeOf({ frontends, backends, members, sourceRanges = [] }: ProxiedPort): number {
  const lists = [frontends, backends.Cluster, backends.Local, members, sourceRanges];
  // The port's name and record are entries too.
  return lists.reduce((sum, { length }) => sum + length, 2);
}
