// The AWS VPC CNI. A real cluster has one family, so each family here is set up as its own would be:
// IPv4 pods live behind a second interface and get SNAT beyond the VPC; IPv6 pods are plainly routed.
// Upstream: aws/amazon-vpc-cni-k8s, pkg/networkutils.
import { CLUSTER_CIDRS, hostIn, LAN, ROUTER_ADDRESS } from '../addresses.ts';
import { chains, iptables, lines } from '../iptables.ts';
import { addRoutes } from '../links.ts';
import { attachRouted } from '../networks/routed.ts';
import type { NetworkStyle } from '../networks/style.ts';
import { checkSources } from '../networks/two-uplinks.ts';
import type { LabNode } from '../node.ts';
import { attachPolicyFilters } from './aws-policy.ts';

const VPC = [LAN.IPv4, CLUSTER_CIDRS.IPv4];
const POD_TABLE = 2;
/** Marks the connections whose packets must leave by the primary interface. */
const PRIMARY = '0x80/0x80';
const RESTORE_MARK = '-j CONNMARK --restore-mark --mask 0x80';

export const awsVpc: NetworkStyle = {
  async setUp(node, router) {
    const second = hostIn(LAN, 110 + node.number);
    await router.plugIn([node, 'eth1'], 'lan');
    // A VPC answers ARP itself. On the lab's bridge, each interface must answer only for its own.
    await node.sysctl({
      'net.ipv4.conf.eth0.rp_filter': 2,
      'net.ipv4.conf.eth0.arp_ignore': 1,
      'net.ipv4.conf.eth1.arp_ignore': 1,
    });
    await node.ip(
      `address add ${second.IPv4}/24 dev eth1 noprefixroute`,
      `route add ${ROUTER_ADDRESS.IPv4} dev eth1 table ${POD_TABLE}`,
      `route add default via ${ROUTER_ADDRESS.IPv4} dev eth1 table ${POD_TABLE}`,
      `rule add priority 1024 fwmark ${PRIMARY} lookup main`,
      `rule add priority 32765 from ${second.IPv4} lookup ${POD_TABLE}`,
    );
    await iptables(node, (family) => (family === 'IPv4' ? hostRules(node) : {}));
    await router.ip(...addRoutes(node.podCidrs, { ...node.address, IPv4: second.IPv4 }));
    await checkSources(router, node, second);
  },

  // The VPC does it all.
  join: () => Promise.resolve(),

  async attach(pod) {
    pod.device = pod.device.replace('veth', 'eni');
    await attachRouted(pod);
    await pod.node.ip(
      `rule add priority 512 to ${pod.address.IPv4} lookup main`,
      `rule add priority 1536 from ${pod.address.IPv4} lookup ${POD_TABLE}`,
    );
  },

  isolate: attachPolicyFilters,
};

function hostRules(node: LabNode): { mangle: string; nat: string } {
  const exceptVpc = (chain: string): string =>
    `${chains(chain)}\n${lines(VPC, (cidr) => `-A ${chain} -d ${cidr} -j RETURN`)}`;
  return {
    mangle: `
      -A PREROUTING -i eth0 -m addrtype --dst-type LOCAL --limit-iface-in -j CONNMARK --set-xmark ${PRIMARY}
      -A PREROUTING -i eni+ ${RESTORE_MARK}
      -A PREROUTING -i vlan+ ${RESTORE_MARK}`,
    nat: `
      ${exceptVpc('AWS-SNAT-CHAIN-0')}
      -A AWS-SNAT-CHAIN-0 ! -o vlan+ -m addrtype ! --dst-type LOCAL -j SNAT --to-source ${node.address.IPv4} --random-fully
      -A POSTROUTING -j AWS-SNAT-CHAIN-0
      ${exceptVpc('AWS-CONNMARK-CHAIN-0')}
      -A AWS-CONNMARK-CHAIN-0 -j CONNMARK --set-xmark ${PRIMARY}
      -A PREROUTING -i eni+ -j AWS-CONNMARK-CHAIN-0
      -A PREROUTING ${RESTORE_MARK}`,
  };
}
