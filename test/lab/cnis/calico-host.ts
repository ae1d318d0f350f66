// A Calico host endpoint on eth0, with the policies that Calico's guide to protecting hosts uses.
import { CLUSTER_CIDRS, LAN, type PerFamily } from '../addresses.ts';
import { chains, iptables, lines } from '../iptables.ts';
import type { LabNode } from '../node.ts';
import { endpointChain, policyChain, type PolicyRules, SET_ACCEPTED } from './calico-rules.ts';

const FAILSAFE_PORTS = [22, 179, 2379, 2380, 5473, 6443, 6666, 6667];

export interface HostPolicy {
  /** The node itself may not open connections to this address. */
  readonly forbidden: PerFamily;
  /** Pre-DNAT policy, for clients outside the cluster: every other NodePort is denied. */
  readonly openNodePorts: readonly number[];
  /** Pre-DNAT policy denies these to clients outside the cluster. */
  readonly closedAddresses: readonly PerFamily[];
}

/** Besides the policy given, the node's own ports are closed to clients outside the cluster. */
export function addHostEndpoint(node: LabNode, policy: HostPolicy): Promise<void> {
  return iptables(node, (family) => {
    const internal: PolicyRules = [
      [`-s ${LAN[family]}`, 'allow'],
      [`-s ${CLUSTER_CIDRS[family]}`, 'allow'],
      [`-p ${family === 'IPv4' ? 'icmp' : 'ipv6-icmp'}`, 'allow'],
    ];
    const preDnat: PolicyRules = [
      ...internal,
      ...['tcp', 'udp'].flatMap((protocol): PolicyRules => [
        [`-p ${protocol} -m multiport --dports ${policy.openNodePorts.join(',')}`, 'allow'],
        [`-p ${protocol} -m multiport --dports 30000:32767`, 'deny'],
      ]),
      ...policy.closedAddresses.map((address) => [`-d ${address[family]}`, 'deny'] as const),
    ];
    const failsafe = `
      ${chains('cali-failsafe-in', 'cali-failsafe-out')}
      ${lines(FAILSAFE_PORTS, (port) => lines(['in', 'out'], (way) => `-A cali-failsafe-${way} -p tcp -m multiport --dports ${port} -j ACCEPT`))}`;
    // In the mangle table too, where it judges the node's own connections after their DNAT.
    const egress = `
      ${policyChain('cali-po-host', [
        [`-d ${policy.forbidden[family]}`, 'deny'],
        ['', 'allow'],
      ])}
      ${endpointChain('cali-th-eth0', { policy: 'cali-po-host', first: ['-j cali-failsafe-out'] })}
      -A cali-to-host-endpoint -o eth0 -g cali-th-eth0`;
    const first = ['-j cali-failsafe-in'];
    return {
      mangle: `
        ${failsafe}
        ${egress}
        ${policyChain('cali-pi-pre-dnat', preDnat)}
        ${endpointChain('cali-fh-eth0', { policy: 'cali-pi-pre-dnat', first, otherwise: 'RETURN' })}
        -A cali-from-host-endpoint -i eth0 -g cali-fh-eth0`,
      filter: `
        ${failsafe}
        ${egress}
        ${policyChain('cali-pi-host', internal)}
        ${endpointChain('cali-fh-eth0', { policy: 'cali-pi-host', first })}
        -A cali-from-host-endpoint -i eth0 -g cali-fh-eth0
        ${forwardChain('cali-fhfw-eth0')}
        ${forwardChain('cali-thfw-eth0')}
        -A cali-from-hep-forward -i eth0 -g cali-fhfw-eth0
        -A cali-to-hep-forward -o eth0 -g cali-thfw-eth0`,
    };
  });
}

/** With no policy for forwarded traffic, a host endpoint allows it. */
function forwardChain(chain: string): string {
  return `
    ${chains(chain)}
    -A ${chain} -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT
    -A ${chain} -m conntrack --ctstate INVALID -j DROP
    -A ${chain} ${SET_ACCEPTED}`;
}
