// The writes for a port's own sets: its members, and the slots of the sets that have no schedule.
import { type Scope, SCOPES } from '../../model/endpoints.ts';
import type { Backend, PortId, ProxiedPort } from '../../model/proxied-port.ts';
import { joinHostPort } from '../../net/address.ts';
import { isWhole, type MemberEntry, sameContent } from './entries.ts';
import type { CachedPort } from '../map-cache.ts';
import type { Write } from './phases.ts';
import { slotsToFill } from './slots.ts';

/** A member is in a set from before its slot is written until after the slot is gone. */
export function planMembers(
  id: PortId,
  cached: CachedPort,
  wanted: ProxiedPort | undefined,
  write: Write,
): void {
  const leaving = new Map(cached.members);
  for (const { address, port, inCluster, inLocal } of wanted?.members ?? []) {
    const key = joinHostPort(address, port);
    const before = leaving.get(key)?.value;
    leaving.delete(key);

    const after = { inCluster, inLocal };
    const interim = isWhole(before)
      ? { inCluster: inCluster || before.inCluster, inLocal: inLocal || before.inLocal }
      : after;
    const entry: MemberEntry = { table: 'members', id, address, port, value: interim };
    if (!sameContent(before, interim)) write('widen members', entry);
    if (!sameContent(interim, after)) write('narrow members', { ...entry, value: after });
  }
  for (const entry of leaving.values()) write('remove members', { ...entry, value: undefined });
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
  cached: CachedPort,
  wanted: ProxiedPort | undefined,
  write: Write,
): void {
  for (const scope of SCOPES) {
    const backends = plainSlotsOf(wanted, scope);
    for (const [index, value] of slotsToFill(cached[scope], backends)) {
      write('fill slots', { table: 'backends', id, scope, index, value });
    }
    cutSlots(id, cached, scope, backends.length, write);
  }
}

export function cutSlots(
  id: PortId,
  cached: CachedPort,
  scope: Scope,
  length: number,
  write: Write,
): void {
  for (let index = cached[scope].length - 1; index >= length; index--) {
    if (cached[scope][index] === undefined) continue;
    write('remove slots', { table: 'backends', id, scope, index, value: undefined });
  }
}
