import { both, CLUSTER_CIDRS, hostIn } from '../addresses.ts';
import { addAddresses, addRoutes, forBothFamilies } from '../links.ts';
import type { LabNode } from '../node.ts';
import { addPodBridge, attachBridged } from './bridge.ts';
import { addSourceNat, type NetworkStyle } from './style.ts';

const TUNNEL = 'flannel.1';
const MTU = 1450;

const macOf = (node: LabNode): string => `02:f1:00:00:00:${String(node.number).padStart(2, '0')}`;

/** As flannel: a bridge on each node, VXLAN between them, and flannel's masquerade rules. */
export const vxlan: NetworkStyle = {
  async setUp(node) {
    await addPodBridge(node, true);
    await node.ip(
      `link add ${TUNNEL} address ${macOf(node)} mtu ${MTU} up type vxlan id 1 ` +
        `local ${node.address.IPv4} dev eth0 dstport 8472 nolearning`,
      ...addAddresses(TUNNEL, hostIn(node.podCidrs, 0)),
    );
    const rules = forBothFamilies((ip, family) => {
      const [cluster, local] = [CLUSTER_CIDRS[family], node.podCidrs[family]];
      const multicast = family === 'IPv4' ? '224.0.0.0/4' : 'ff00::/8';
      return `
        ${ip} saddr ${local} ${ip} daddr ${cluster} return
        ${ip} daddr ${local} return
        ${ip} saddr ${cluster} ${ip} daddr != ${multicast} masquerade fully-random
        ${ip} saddr != ${cluster} ${ip} daddr ${cluster} masquerade fully-random`;
    });
    await addSourceNat(node, rules);
  },

  async join(node, peer) {
    const gateway = hostIn(peer.podCidrs, 0);
    await node.run(['bridge', 'fdb', 'add', macOf(peer), 'dev', TUNNEL, 'dst', peer.address.IPv4]);
    await node.ip(
      ...both(gateway).map((address) => `neigh add ${address} lladdr ${macOf(peer)} dev ${TUNNEL}`),
      ...addRoutes(peer.podCidrs, gateway, `dev ${TUNNEL} onlink`),
    );
  },

  attach: (pod) => attachBridged(pod, MTU),
};
