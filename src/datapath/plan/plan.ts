// Orders writes so that the tables are valid after each one: wherever the agent is killed, and
// whenever a packet looks, a frontend leads to one of its old or new backends.
import { SCOPES } from '../../model/endpoints.ts';
import { formatDestination } from '../../model/frontends.ts';
import type { PortId, ProxiedPort } from '../../model/proxied-port.ts';
import { joinHostPort } from '../../net/address.ts';
import { formatCidr } from '../../net/cidr.ts';
import {
  type Entry,
  isWhole,
  type MemberEntry,
  type PortRecord,
  sameContent,
  type Table,
} from './entries.ts';
import { HeldPort, type Mirror } from './mirror.ts';
import { slotsToFill } from './slots.ts';

/** What is pointed to comes before what points to it, and goes after it. */
const PHASES = [
  'add names',
  'widen members',
  'add ranges',
  'fill slots',
  'publish ports',
  'point frontends',
  'remove frontends',
  'lift guards',
  'remove ports',
  'remove slots',
  'remove ranges',
  'narrow members',
  'remove members',
  'remove names',
] as const;
type Phase = (typeof PHASES)[number];

/** Writes to one table that are either all updates or all deletions. */
export interface Batch {
  readonly table: Table;
  readonly deletes: boolean;
  readonly entries: readonly Entry[];
}

/** The ports to change, each with its new state, or with undefined if it is to go. */
export type Changes = ReadonlyMap<PortId, ProxiedPort | undefined>;

type Write = (phase: Phase, entry: Entry) => void;
type Held = Readonly<HeldPort>;

const NOTHING_HELD: Held = new HeldPort();

/**
 * However many ports change, the result is at most one batch for each phase. A frontend that passes
 * from one port to another is replaced in one write if both are among the changes.
 */
export function planWrites(mirror: Mirror, changes: Changes): Batch[] {
  const phases = new Map<Phase, Entry[]>();
  const write: Write = (phase, entry) => {
    const entries = phases.get(phase);
    if (entries) entries.push(entry);
    else phases.set(phase, [entry]);
  };

  for (const [id, wanted] of changes) {
    const held = mirror.port(id) ?? NOTHING_HELD;
    planName(id, held, wanted, write);
    planMembers(id, held, wanted, write);
    planRanges(id, held, wanted, write);
    planSlots(id, held, wanted, write);
    planRecord(id, held, wanted, write);
  }
  planFrontends(mirror, changes, write);

  return PHASES.flatMap((phase) => {
    const entries = phases.get(phase) ?? [];
    const [first] = entries;
    return first ? [{ table: first.table, deletes: first.value === undefined, entries }] : [];
  });
}

function planName(id: PortId, held: Held, wanted: ProxiedPort | undefined, write: Write): void {
  const value = wanted && {
    service: storable(wanted.service, 127),
    port: storable(wanted.name, 63),
  };
  if (sameContent(held.name, value)) return;
  write(value ? 'add names' : 'remove names', { table: 'names', id, value });
}

/** Names from an API server always pass unchanged; those from a manifest may not. */
function storable(name: string, length: number): string {
  return name.replace(/[^ -~]/g, '?').slice(0, length);
}

/** A member is in a set from before its slot is written until after the slot is gone. */
function planMembers(id: PortId, held: Held, wanted: ProxiedPort | undefined, write: Write): void {
  const leaving = new Map(held.members);
  for (const { address, port, inCluster, inLocal } of wanted?.members ?? []) {
    const key = joinHostPort(address, port);
    const before = leaving.get(key)?.value;
    leaving.delete(key);

    const after = { inCluster, inLocal };
    const meanwhile = isWhole(before)
      ? { inCluster: inCluster || before.inCluster, inLocal: inLocal || before.inLocal }
      : after;
    const entry: MemberEntry = { table: 'members', id, address, port, value: meanwhile };
    if (!sameContent(before, meanwhile)) write('widen members', entry);
    if (!sameContent(meanwhile, after)) write('narrow members', { ...entry, value: after });
  }
  for (const entry of leaving.values()) write('remove members', { ...entry, value: undefined });
}

function planRanges(id: PortId, held: Held, wanted: ProxiedPort | undefined, write: Write): void {
  const leaving = new Map(held.ranges);
  for (const range of wanted?.sourceRanges ?? []) {
    const key = formatCidr(range);
    if (leaving.get(key)?.value !== true) {
      write('add ranges', { table: 'source_ranges', id, range, value: true });
    }
    leaving.delete(key);
  }
  for (const entry of leaving.values()) write('remove ranges', { ...entry, value: undefined });
}

function planSlots(id: PortId, held: Held, wanted: ProxiedPort | undefined, write: Write): void {
  for (const scope of SCOPES) {
    const slots = held[scope];
    const backends = wanted?.backends[scope] ?? [];
    for (const [index, value] of slotsToFill(slots, backends)) {
      write('fill slots', { table: 'backends', id, scope, index, value });
    }
    for (let index = slots.length - 1; index >= backends.length; index--) {
      if (slots[index] === undefined) continue;
      write('remove slots', { table: 'backends', id, scope, index, value: undefined });
    }
  }
}

function planRecord(id: PortId, held: Held, wanted: ProxiedPort | undefined, write: Write): void {
  const before = held.record;
  if (!wanted) {
    if (before) write('remove ports', { table: 'ports', id, value: undefined });
    return;
  }
  const after: PortRecord = {
    clusterCount: wanted.backends.Cluster.length,
    localCount: wanted.backends.Local.length,
    affinitySeconds: wanted.affinitySeconds,
    internalLocal: wanted.internalLocal,
    externalLocal: wanted.externalLocal,
    guarded: wanted.sourceRanges !== undefined,
  };
  // A load balancer frontend that is on its way out must not be open to everyone first.
  const meanwhile = isWhole(before) && before.guarded ? { ...after, guarded: true } : after;
  if (!sameContent(before, meanwhile))
    write('publish ports', { table: 'ports', id, value: meanwhile });
  if (!sameContent(meanwhile, after)) write('lift guards', { table: 'ports', id, value: after });
}

function planFrontends(mirror: Mirror, changes: Changes, write: Write): void {
  const staying = new Set<string>();
  for (const [id, wanted] of changes) {
    for (const { address, port, protocol, kind } of wanted?.frontends ?? []) {
      const entry: Entry = { table: 'services', address, port, protocol, value: { id, kind } };
      staying.add(formatDestination(entry));
      if (!sameContent(mirror.contentAt(entry), entry.value)) write('point frontends', entry);
    }
  }
  for (const id of changes.keys()) {
    for (const entry of mirror.port(id)?.frontends ?? []) {
      if (staying.has(formatDestination(entry))) continue;
      write('remove frontends', { ...entry, value: undefined });
    }
  }
}
