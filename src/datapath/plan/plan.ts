// Orders writes so that the tables are valid after each one: wherever the agent is killed, and
// whenever a packet looks, a frontend leads to one of its old or new backends.
import { type Scope, SCOPES } from '../../model/endpoints.ts';
import { formatDestination } from '../../model/frontends.ts';
import type { Backend, PortId, ProxiedPort } from '../../model/proxied-port.ts';
import type { Schedule, ScheduleReference } from '../../model/schedule.ts';
import { joinHostPort } from '../../net/address.ts';
import { formatCidr } from '../../net/cidr.ts';
import {
  type Entry,
  isWhole,
  type MemberEntry,
  type PortRecord,
  sameContent,
  type Table,
  withBalancing,
} from './entries.ts';
import { HeldPort, type Mirror } from './mirror.ts';
import { pagesOf, scheduleChanges } from './schedules.ts';
import { slotsToFill } from './slots.ts';

/** What is pointed to comes before what points to it, and goes after it. */
const PHASES = [
  'add names',
  'widen members',
  'add ranges',
  'fill slots',
  'add pages',
  'publish ports',
  'point frontends',
  'remove frontends',
  'lift guards',
  'remove ports',
  'remove pages',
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

/** The ports to change, each with its new state, or undefined if it is to go. Schedules follow. */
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

  const schedules = scheduleChanges(mirror, changes);
  for (const [id, wanted] of changes) {
    const held = mirror.port(id) ?? NOTHING_HELD;
    planName(id, held, wanted, write);
    planMembers(id, held, wanted, write);
    planRanges(id, held, wanted, write);
    planRecord(id, held, wanted, write);
    if (schedules.has(id)) continue;
    planSlots(id, held, wanted, write);
    planPages(id, held, [], write);
  }
  for (const [id, fate] of schedules) {
    if (fate === 'in use') continue;
    const held = mirror.port(id) ?? NOTHING_HELD;
    planSchedule(id, held, fate === 'unused' ? undefined : fate, write);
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

/** A set with a schedule has no slots of its own. One without has equal weights, and stores none. */
function plainSlotsOf(port: ProxiedPort | undefined, scope: Scope): readonly Backend[] {
  if (!port || port.schedules?.[scope]) return [];
  const backends = port.backends[scope];
  if (!backends.some(({ weight }) => weight)) return backends;
  return backends.map(({ address, port, onNode }) => ({ address, port, onNode }));
}

function planSlots(id: PortId, held: Held, wanted: ProxiedPort | undefined, write: Write): void {
  for (const scope of SCOPES) {
    const backends = plainSlotsOf(wanted, scope);
    for (const [index, value] of slotsToFill(held[scope], backends)) {
      write('fill slots', { table: 'backends', id, scope, index, value });
    }
    cutSlots(id, held, scope, backends.length, write);
  }
}

function cutSlots(id: PortId, held: Held, scope: Scope, length: number, write: Write): void {
  for (let index = held[scope].length - 1; index >= length; index--) {
    if (held[scope][index] === undefined) continue;
    write('remove slots', { table: 'backends', id, scope, index, value: undefined });
  }
}

/** The table refers to slots by index, so each backend has one slot that it must be in. */
function planSchedule(id: PortId, held: Held, wanted: Schedule | undefined, write: Write): void {
  const slots = wanted?.slots ?? [];
  slots.forEach((value, index) => {
    if (sameContent(held.Cluster[index], value)) return;
    write('fill slots', { table: 'backends', id, scope: 'Cluster', index, value });
  });
  cutSlots(id, held, 'Cluster', slots.length, write);
  cutSlots(id, held, 'Local', 0, write);
  planPages(id, held, wanted ? pagesOf(wanted) : [], write);
}

function planPages(id: PortId, held: Held, wanted: readonly Uint16Array[], write: Write): void {
  wanted.forEach((value, page) => {
    if (sameContent(held.pages?.get(page)?.value, value)) return;
    write('add pages', { table: 'schedules', id, page, value });
  });
  for (const entry of held.pages?.values() ?? []) {
    if (entry.page >= wanted.length) write('remove pages', { ...entry, value: undefined });
  }
}

function referenceTo(schedule: Schedule | undefined): ScheduleReference | undefined {
  return schedule && { id: schedule.id, length: schedule.length, targetPort: schedule.targetPort };
}

function planRecord(id: PortId, held: Held, wanted: ProxiedPort | undefined, write: Write): void {
  const before = held.record;
  if (!wanted) {
    if (before) write('remove ports', { table: 'ports', id, value: undefined });
    return;
  }
  const plain: PortRecord = {
    clusterCount: wanted.backends.Cluster.length,
    localCount: wanted.backends.Local.length,
    affinitySeconds: wanted.affinitySeconds,
    internalLocal: wanted.internalLocal,
    externalLocal: wanted.externalLocal,
    guarded: wanted.sourceRanges !== undefined,
  };
  const after = withBalancing(plain, {
    algorithm: wanted.algorithm,
    skipDeadBackends: wanted.skipDeadBackends,
    Cluster: referenceTo(wanted.schedules?.Cluster),
    Local: referenceTo(wanted.schedules?.Local),
  });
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
