// kindnet and GKE: the real ptp and portmap plugins, and an agent that masquerades by destination.
// Upstream: kubernetes-sigs/kind, images/kindnetd/cmd/kindnetd/masq.go; kubernetes-sigs/ip-masq-agent.
import { both, CLUSTER_CIDRS, LOAD_BALANCER_CIDRS, type PerFamily } from '../addresses.ts';
import { chains, iptables, lines } from '../iptables.ts';
import { addRoutes } from '../links.ts';
import { cniPlugin } from '../networks/cni.ts';
import type { NetworkStyle } from '../networks/style.ts';
import type { LabNode } from '../node.ts';

const PRIVATE_RANGES = {
  IPv4: ['169.254.0.0/16', '10.0.0.0/8', '172.16.0.0/12', '192.168.0.0/16'],
  IPv6: ['fe80::/10', 'fc00::/7'],
};

export const kindnet: NetworkStyle = {
  ...cniPlugin('ptp'),
  setUp: (node) =>
    masquerade(node, 'KIND-MASQ-AGENT', { IPv4: [CLUSTER_CIDRS.IPv4], IPv6: [CLUSTER_CIDRS.IPv6] }),
};

export const gke: NetworkStyle = {
  ...cniPlugin('ptp'),

  async setUp(node, router) {
    await router.ip(...addRoutes(node.podCidrs, node.address));
    // The guest agent makes a balancer's addresses local, so that the node accepts their packets.
    await node.ip(
      ...both(LOAD_BALANCER_CIDRS).map((cidr) => `route add local ${cidr} dev eth0 proto 66`),
    );
    await masquerade(node, 'IP-MASQ', PRIVATE_RANGES, '--random-fully');
  },
};

function masquerade(
  node: LabNode,
  chain: string,
  except: PerFamily<readonly string[]>,
  options = '',
): Promise<void> {
  return iptables(node, (family) => ({
    nat: `
      ${chains(chain)}
      -A POSTROUTING -m addrtype ! --dst-type LOCAL -j ${chain}
      ${lines(except[family], (cidr) => `-A ${chain} -d ${cidr} -j RETURN`)}
      -A ${chain} -j MASQUERADE ${options}`,
  }));
}
