// Moves the UDP flows that netfilter translates off backends that have gone, as kube-proxy does: by
// deleting their conntrack entries. The programs do it sooner, but never see the node's own in time.
import { setImmediate as nextTurn } from 'node:timers/promises';
import type { Tables } from '../../datapath/maps/table.ts';
import { type FoundEntry, isSameEndpoint, Status } from '../../datapath/netlink/conntrack.ts';
import { deleteEntries, listUdpEntries } from '../../datapath/netlink/conntrack-udp.ts';
import { type Destination, formatDestination, WILDCARD } from '../../model/frontends.ts';
import { type Family, familyOf, joinHostPort } from '../../net/address.ts';
import type { MapCache } from '../map-cache.ts';
import { isWhole } from '../plan/entries.ts';

/** `frontends` are those that have changed, or have gone. */
export async function deleteStaleUdpEntries(
  frontends: readonly Destination[],
  cache: MapCache,
  { addresses }: Pick<Tables, 'addresses'>,
): Promise<void> {
  const changed = new Set(frontends.map(formatDestination));
  const targetOf = (frontend: Destination): unknown =>
    cache.contentAt({ table: 'services', ...frontend, value: undefined });

  const isStale = (family: Family, { original, reply, status }: FoundEntry): boolean => {
    const exact: Destination = { ...original.destination, protocol: 'UDP' };
    const isNodePort =
      !changed.has(formatDestination(exact)) &&
      !targetOf(exact) &&
      (exact.address.startsWith('127.') || addresses.get(exact.address));
    const frontend = isNodePort ? { ...exact, address: WILDCARD[family] } : exact;
    if (!changed.has(formatDestination(frontend))) return false;

    // One that was not translated is older than the Service, unless something has answered it.
    if (isSameEndpoint(original.destination, reply.source)) return !(status & Status.SEEN_REPLY);
    const target = cache.current({ table: 'services', ...frontend, value: undefined });
    const port =
      target.table === 'services' && isWhole(target.value) && cache.port(target.value.id);
    return !port || !port.members?.has(joinHostPort(reply.source.address, reply.source.port));
  };

  const ports = new Set(frontends.map(({ port }) => port));
  for (const family of new Set(frontends.map(({ address }) => familyOf(address)))) {
    for await (const entries of listUdpEntries(family, ports)) {
      deleteEntries(entries.filter((entry) => isStale(family, entry)));
      await nextTurn();
    }
  }
}
