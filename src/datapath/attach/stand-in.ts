// On a node with no default route, sockets that need the packet path are connected to a stand-in
// address. Its route leads to the loopback device, where tc egress translates their packets.
import { isDeepStrictEqual } from 'node:util';
import { STAND_INS } from '../../model/frontends.ts';
import { type Address, FAMILIES, type Family } from '../../net/address.ts';
import { acceptLocalSources } from '../netlink/interfaces.ts';
import {
  deleteLocalRoute,
  listLocalRoutes,
  type LocalRoute,
  setLocalRoute,
} from '../netlink/routes.ts';
import type { Findings } from './findings.ts';
import { LOOPBACK_INDEX } from './network.ts';
import { nodeAddress, type NodeView } from './node-entries.ts';

/** The socket cannot learn the real path's MTU, so it keeps to one that every path has. */
const MTU = 1280;

export class StandInRoutes {
  /** The source of each route that was in place after the last pass. */
  readonly #sources = new Map<Family, Address>();

  /** Returns the stand-ins that have a route. */
  async converge(
    view: NodeView,
    routes: readonly LocalRoute[],
    findings: Findings,
  ): Promise<Partial<Record<Family, Address>>> {
    for (const family of FAMILIES) {
      const [destination, source] = [STAND_INS[family], nodeAddress(view, family)];
      const found = routes.find((route) => route.destination === destination);
      const wasInPlace = this.#sources.get(family) === source;
      this.#sources.delete(family);
      if (source === undefined) {
        if (found) await deleteLocalRoute(destination);
        continue;
      }

      const loopback = view.network.interfaces.find(({ index }) => index === LOOPBACK_INDEX);
      const lacksAcceptLocal = family === 'IPv4' && !loopback?.acceptsLocal;
      if (lacksAcceptLocal || !isDeepStrictEqual(found, { destination, source, mtu: MTU })) {
        try {
          // A packet that is handed back still has one of the node's addresses as its source.
          if (lacksAcceptLocal) await acceptLocalSources(LOOPBACK_INDEX);
          await setLocalRoute(destination, source, MTU);
        } catch (error) {
          findings.warn(`cannot route the stand-in address ${destination}`, error);
          continue;
        }
        if (wasInPlace) findings.repaired('route', destination);
      }
      this.#sources.set(family, source);
    }
    return Object.fromEntries([...this.#sources.keys()].map((each) => [each, STAND_INS[each]]));
  }
}

export async function removeStandInRoutes(): Promise<void> {
  for (const { destination } of await listLocalRoutes()) {
    if (Object.values(STAND_INS).includes(destination)) await deleteLocalRoute(destination);
  }
}
