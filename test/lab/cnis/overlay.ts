// How one node's pods reach another's.
import { FAMILIES, hostIn, type PerFamily } from '../addresses.ts';
import type { LabNode } from '../node.ts';

export interface Overlay {
  /** The pods' MTU. */
  readonly mtu: number;
  /** The device that carries each family, if it is encapsulated. */
  readonly devices: Partial<PerFamily<string>>;
  setUp(node: LabNode): Promise<unknown>;
  join(node: LabNode, peer: LabNode): Promise<unknown>;
}

const tunnelAddress = (node: LabNode): PerFamily => hostIn(node.podCidrs, 0);
const macOf = (node: LabNode): string => `66:00:00:00:00:${String(node.number).padStart(2, '0')}`;

/** A device for each family, with static neighbours and forwarding entries. */
export function vxlanOverlay(devices: PerFamily<string>, id: number, port: number): Overlay {
  const mtus = { IPv4: 1450, IPv6: 1430 };
  return {
    mtu: mtus.IPv6,
    devices,

    setUp: (node) =>
      node.ip(
        ...FAMILIES.flatMap((family) => [
          `link add ${devices[family]} address ${macOf(node)} mtu ${mtus[family]} up type vxlan ` +
            `id ${id} local ${node.address[family]} dev eth0 dstport ${port} nolearning`,
          `address add ${tunnelAddress(node)[family]} dev ${devices[family]}`,
        ]),
      ),

    async join(node, peer) {
      for (const family of FAMILIES) {
        const [device, gateway, mac] = [devices[family], tunnelAddress(peer)[family], macOf(peer)];
        await node.run(['bridge', 'fdb', 'add', mac, 'dev', device, 'dst', peer.address[family]]);
        await node.ip(
          `neigh add ${gateway} lladdr ${mac} dev ${device}`,
          `route add ${peer.podCidrs[family]} via ${gateway} dev ${device} onlink`,
        );
      }
    },
  };
}

/** IPv4 goes through the kernel's own `tunl0`, and IPv6 is routed. It needs the ipip module. */
export const ipipOverlay: Overlay = {
  mtu: 1480,
  devices: { IPv4: 'tunl0' },
  setUp: (node) =>
    node.ip('link set tunl0 mtu 1480 up', `address add ${tunnelAddress(node).IPv4} dev tunl0`),
  join: (node, peer) =>
    node.ip(
      `route add ${peer.podCidrs.IPv4} via ${peer.address.IPv4} dev tunl0 onlink`,
      `route add ${peer.podCidrs.IPv6} via ${peer.address.IPv6}`,
    ),
};
