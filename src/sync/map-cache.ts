import { type Scope, SCOPES } from '../model/endpoints.ts';
import { formatDestination } from '../model/frontends.ts';
import type { Backend, PortId } from '../model/proxied-port.ts';
import { joinHostPort } from '../net/address.ts';
import { formatCidr } from '../net/cidr.ts';
import {
  type Content,
  type Counts,
  type Entry,
  type FrontendEntry,
  type MemberEntry,
  noEntries,
  type PageEntry,
  portIdIn,
  type PortName,
  type PortRecord,
  type RangeEntry,
  schedulesNamedBy,
} from './plan/entries.ts';

/** Everything that the tables hold under the id of a port or schedule. There may be a million. */
export class PortEntries implements Record<Scope, Content<Backend>[]> {
  name: Content<PortName>;
  record: Content<PortRecord>;
  Cluster: Content<Backend>[] = [];
  Local: Content<Backend>[] = [];
  frontends: readonly FrontendEntry[] = [];
  /** By `joinHostPort`. */
  members: Map<string, MemberEntry> | undefined;
  /** By `formatCidr`. */
  ranges: Map<string, RangeEntry> | undefined;
  pages: Map<number, PageEntry> | undefined;
  size = 0;
}

export type CachedPort = Readonly<PortEntries>;

/**
 * The agent's copy of the Service tables, however broken they are. It is filled from the kernel at
 * start-up, and then follows each write and each difference that an audit finds.
 */
export class MapCache {
  readonly #ports = new Map<PortId, PortEntries>();
  readonly #frontends = new Map<string, FrontendEntry>();
  /** For each schedule that a record names, the ports of those records. */
  readonly #users = new Map<bigint, Set<PortId>>();
  readonly #used = noEntries();

  get used(): Readonly<Counts> {
    return this.#used;
  }

  ids(): MapIterator<PortId> {
    return this.#ports.keys();
  }

  ports(): MapIterator<CachedPort> {
    return this.#ports.values();
  }

  port(id: PortId): CachedPort | undefined {
    return this.#ports.get(id);
  }

  usersOf(schedule: bigint): PortId[] {
    return [...(this.#users.get(schedule) ?? [])];
  }

  /** What is cached under the key of `entry`, as an entry. */
  current(entry: Entry): Entry {
    if (entry.table === 'services') {
      return this.#frontends.get(formatDestination(entry)) ?? { ...entry, value: undefined };
    }
    return { ...entry, value: this.contentAt(entry) } as Entry;
  }

  /** What is cached under the key of `entry`. */
  contentAt(entry: Entry): Entry['value'] {
    if (entry.table === 'services') return this.#frontends.get(formatDestination(entry))?.value;
    const port = this.#ports.get(entry.id);
    switch (entry.table) {
      case 'names':
        return port?.name;
      case 'ports':
        return port?.record;
      case 'backends':
        return port?.[entry.scope][entry.index];
      case 'schedules':
        return port?.pages?.get(entry.page)?.value;
      case 'members':
        return port?.members?.get(joinHostPort(entry.address, entry.port))?.value;
      case 'source_ranges':
        return port?.ranges?.get(formatCidr(entry.range))?.value;
    }
  }

  set(entry: Entry): void {
    if (entry.table === 'services') {
      this.#setFrontend(entry);
      return;
    }

    const growth = Number(entry.value !== undefined) - Number(this.contentAt(entry) !== undefined);
    const port = this.#resize(entry, growth);
    switch (entry.table) {
      case 'names':
        port.name = entry.value;
        break;
      case 'ports':
        this.#followSchedules(entry.id, port.record, entry.value);
        port.record = entry.value;
        break;
      case 'backends': {
        const slots = port[entry.scope];
        slots[entry.index] = entry.value;
        while (slots.length > 0 && slots.at(-1) === undefined) slots.pop();
        break;
      }
      case 'schedules':
        port.pages = withEntry(port.pages, entry.page, entry);
        break;
      case 'members':
        port.members = withEntry(port.members, joinHostPort(entry.address, entry.port), entry);
        break;
      case 'source_ranges':
        port.ranges = withEntry(port.ranges, formatCidr(entry.range), entry);
    }
  }

  entriesOf(id: PortId): Entry[] {
    const port = this.#ports.get(id);
    if (!port) return [];
    const entries: Entry[] = [
      ...port.frontends,
      { table: 'names', id, value: port.name },
      { table: 'ports', id, value: port.record },
      ...(port.members?.values() ?? []),
      ...(port.ranges?.values() ?? []),
      ...(port.pages?.values() ?? []),
    ];
    for (const scope of SCOPES) {
      port[scope].forEach((value, index) => {
        entries.push({ table: 'backends', id, scope, index, value });
      });
    }
    return entries.filter(({ value }) => value !== undefined);
  }

  #followSchedules(id: PortId, before: Content<PortRecord>, after: Content<PortRecord>): void {
    for (const schedule of schedulesNamedBy(before)) {
      const users = this.#users.get(schedule);
      if (users?.delete(id) && users.size === 0) this.#users.delete(schedule);
    }
    for (const schedule of schedulesNamedBy(after)) {
      this.#users.set(schedule, (this.#users.get(schedule) ?? new Set<PortId>()).add(id));
    }
  }

  #setFrontend(entry: FrontendEntry): void {
    const destination = formatDestination(entry);
    const before = this.#frontends.get(destination);
    if (before) {
      const port = this.#resize(before, -1);
      port.frontends = port.frontends.filter((frontend) => frontend !== before);
      this.#frontends.delete(destination);
    }
    if (entry.value === undefined) return;
    const port = this.#resize(entry, 1);
    port.frontends = port.frontends.concat(entry);
    this.#frontends.set(destination, entry);
  }

  /** Counts an entry in or out of its port, which is kept only while it has some. */
  #resize(entry: Entry, growth: number): PortEntries {
    const id = portIdIn(entry);
    const known = this.#ports.get(id);
    const port = known ?? new PortEntries();
    port.size += growth;
    this.#used[entry.table] += growth;
    if (port.size === 0) this.#ports.delete(id);
    else if (!known) this.#ports.set(id, port);
    return port;
  }
}

function withEntry<Key, T extends Entry>(
  entries: Map<Key, T> = new Map(),
  key: Key,
  entry: T,
): Map<Key, T> | undefined {
  if (entry.value === undefined) entries.delete(key);
  else entries.set(key, entry);
  return entries.size > 0 ? entries : undefined;
}
