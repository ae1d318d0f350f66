// The Service tables, decoded. One type describes what the kernel holds and what is written to it.
import type { Scope } from '../../model/endpoints.ts';
import type { Destination, FrontendKind } from '../../model/frontends.ts';
import type { Backend, PortId } from '../../model/proxied-port.ts';
import type { Address } from '../../net/address.ts';
import type { Cidr } from '../../net/cidr.ts';

export const TABLES = [
  'names',
  'members',
  'source_ranges',
  'backends',
  'ports',
  'services',
] as const;
export type Table = (typeof TABLES)[number];

/** A number of entries for each table. */
export type Counts = Record<Table, number>;

export function noEntries(): Counts {
  return { names: 0, members: 0, source_ranges: 0, backends: 0, ports: 0, services: 0 };
}

/** What stands under a key: a value, something whose seal is broken, or nothing. */
export type Content<T> = T | 'damaged' | undefined;

export interface PortName {
  readonly service: string;
  readonly port: string;
}

export interface Membership {
  readonly inCluster: boolean;
  readonly inLocal: boolean;
}

export interface PortRecord {
  readonly clusterCount: number;
  readonly localCount: number;
  readonly affinitySeconds: number;
  readonly internalLocal: boolean;
  readonly externalLocal: boolean;
  /** Whether load balancer frontends admit only the port's source ranges. */
  readonly guarded: boolean;
}

export interface Target {
  readonly id: PortId;
  readonly kind: FrontendKind;
}

interface Row<Name extends Table, T> {
  readonly table: Name;
  readonly value: Content<T>;
}

type OfPort<Key = unknown> = Readonly<{ id: PortId } & Key>;

export type NameEntry = Row<'names', PortName> & OfPort;
export type MemberEntry = Row<'members', Membership> & OfPort<{ address: Address; port: number }>;
export type RangeEntry = Row<'source_ranges', true> & OfPort<{ range: Cidr }>;
export type SlotEntry = Row<'backends', Backend> & OfPort<{ scope: Scope; index: number }>;
export type PortEntry = Row<'ports', PortRecord> & OfPort;
export type FrontendEntry = Row<'services', Target> & Destination;

/** A key and its content. As a write, an entry with no value is a deletion. */
export type Entry = NameEntry | MemberEntry | RangeEntry | SlotEntry | PortEntry | FrontendEntry;

/** Where a damaged frontend is filed. No Service port has this id. */
export const NO_PORT: PortId = 0n;

export function portIdIn(entry: Entry): PortId {
  if (entry.table !== 'services') return entry.id;
  return typeof entry.value === 'object' ? entry.value.id : NO_PORT;
}

export function isWhole<T>(content: Content<T>): content is T {
  return content !== undefined && content !== 'damaged';
}

/** Values are flat, so this is all the comparing that they need. */
export function sameContent(a: Entry['value'], b: Entry['value']): boolean {
  if (typeof a !== 'object' || typeof b !== 'object') return a === b;
  for (const field in a) if (Reflect.get(a, field) !== Reflect.get(b, field)) return false;
  return true;
}
