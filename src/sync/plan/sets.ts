// The writes for a port's own sets: its members, and the slots of the sets that have no schedule.
import { type Scope, SCOPES } from '../../model/endpoints.ts';
import type { Backend, PortId, ProxiedPort } from '../../model/proxied-port.ts';
import { isAmendment } from '../../model/roster.ts';
import { joinHostPort } from '../../net/address.ts';
import { isWhole, type MemberEntry, sameContent } from './entries.ts';
import type { Held } from '../map-cache.ts';
import type { Write } from './phases.ts';
import { slotsToAmend, slotsToFill } from './slots.ts';

/** How many backends a set is to have. */
export function sizeOf(wanted: ProxiedPort, scope: Scope, held: Held | undefined): number {
  const { length } = wanted.backends[scope];
  if (!isAmendment(wanted)) return length;
  return (held?.[scope].length ?? 0) - wanted.replaces.backends[scope].length + length;
}

/** A member is in a set from before its slot is written until after the slot is gone. */
export function planMembers(
  id: PortId,
  held: Held,
  wanted: ProxiedPort | undefined,
  write: Write,
): void {
  const leaving = membersAtStake(held, wanted);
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

function membersAtStake(held: Held, wanted: ProxiedPort | undefined): Map<string, MemberEntry> {
  if (!isAmendment(wanted)) return new Map(held.members);
  const keys = wanted.replaces.members.map(({ address, port }) => joinHostPort(address, port));
  return new Map(keys.map((key) => [key, held.members?.get(key) as MemberEntry]));
}

/** A set with a schedule has no slots of its own. One without has equal weights, and stores none. */
function plainSlotsOf(port: ProxiedPort | undefined, scope: Scope): readonly Backend[] {
  if (!port || port.schedules?.[scope]) return [];
  const backends = port.backends[scope];
  if (!backends.some(({ weight }) => weight)) return backends;
  return backends.map(({ address, port, onNode }) => ({ address, port, onNode }));
}

export function planSlots(
  id: PortId,
  held: Held,
  wanted: ProxiedPort | undefined,
  write: Write,
): void {
  for (const scope of SCOPES) {
    const backends = plainSlotsOf(wanted, scope);
    const [fills, length] = isAmendment(wanted)
      ? [
          slotsToAmend(held[scope], wanted.replaces.backends[scope], backends),
          sizeOf(wanted, scope, held),
        ]
      : [slotsToFill(held[scope], backends), backends.length];
    for (const [index, value] of fills) {
      write('fill slots', { table: 'backends', id, scope, index, value });
    }
    cutSlots(id, held, scope, length, write);
  }
}

export function cutSlots(id: PortId, held: Held, scope: Scope, length: number, write: Write): void {
  for (let index = held[scope].length - 1; index >= length; index--) {
    if (held[scope][index] === undefined) continue;
    write('remove slots', { table: 'backends', id, scope, index, value: undefined });
  }
}
