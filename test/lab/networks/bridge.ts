import { hostIn, onNetwork } from '../addresses.ts';
import {
  addAddresses,
  addBridge,
  addRoutes,
  addVeth,
  bridgeNetfilter,
  waitUntilUp,
} from '../links.ts';
import type { LabNode, Pod } from '../node.ts';
import { joinDirectly, type NetworkStyle, routeNatively } from './style.ts';

export const POD_BRIDGE = 'cni0';

export async function addPodBridge(node: LabNode, netfilter: boolean): Promise<void> {
  const gateway = onNetwork(hostIn(node.podCidrs, 1), node.podCidrs);
  await node.sysctl(bridgeNetfilter(netfilter));
  await node.ip(addBridge(POD_BRIDGE), ...addAddresses(POD_BRIDGE, gateway));
}

export async function attachBridged(pod: Pod, mtu?: number): Promise<void> {
  const { node, device } = pod;
  await addVeth([node, device], [pod, 'eth0'], mtu);
  await node.ip(
    `link set ${device} master ${POD_BRIDGE}`,
    `link set ${device} type bridge_slave hairpin on`,
  );
  await pod.ip(
    ...addAddresses('eth0', onNetwork(pod.address, node.podCidrs)),
    ...addRoutes('default', hostIn(node.podCidrs, 1)),
  );
  await waitUntilUp([node, POD_BRIDGE]);
}

/** As kubenet, or flannel's host-gw: a bridge on each node, and plain routes between them. */
export function bridged({ netfilter }: { netfilter: boolean }): NetworkStyle {
  return {
    async setUp(node, router) {
      await addPodBridge(node, netfilter);
      await routeNatively(node, router);
    },
    join: joinDirectly,
    attach: attachBridged,
  };
}
