// The chains that Felix writes in iptables mode, with its default marks.
// Upstream: projectcalico/calico, felix/rules/{static,endpoints,nat}.go.
import type { Family } from '../../../src/net/address.ts';
import { chains, lines, type Tables } from '../iptables.ts';

export const VXLAN_PORT = 4789;
export const SET_ACCEPTED = '-j MARK --set-xmark 0x10000/0x10000';
export const ACCEPTED = '-m mark --mark 0x10000/0x10000';
const CLEAR_MARKS = '-j MARK --set-xmark 0/0xf0000';
const FROM_WORKLOAD = '0x40000/0x40000';

/** The built-in chains at whose top Felix keeps a jump to its own. */
export const HOOKS = {
  raw: ['PREROUTING', 'OUTPUT'],
  mangle: ['PREROUTING', 'POSTROUTING'],
  nat: ['PREROUTING', 'OUTPUT'],
  filter: ['INPUT', 'FORWARD', 'OUTPUT'],
};

export const setName = (id: string) => (family: Family) => `cali${family === 'IPv4' ? 4 : 6}0${id}`;

export const inSet = (id: string, family: Family, side: 'src' | 'dst'): string =>
  `-m set --match-set ${setName(id)(family)} ${side}`;

function hooks(table: keyof typeof HOOKS): string {
  return lines(HOOKS[table], (hook) => `:cali-${hook} -\n-I ${hook} -j cali-${hook}`);
}

/** What every node has. `tunnel` is this family's VXLAN device, if it has one. */
export function staticChains(family: Family, tunnel: string | undefined): Tables {
  const ifTunnel = (rules: string): string => (tunnel ? rules : '');
  const outer = `-p udp -m multiport --dports ${VXLAN_PORT}`;
  const routerIcmp = family === 'IPv6' ? [130, 131, 132, 133, 135, 136] : [];
  const hostEndpoints = chains('cali-from-host-endpoint', 'cali-to-host-endpoint');
  return {
    raw: `
      ${hostEndpoints}
      ${chains('cali-rpf-skip')}
      ${hooks('raw')}
      -A cali-PREROUTING ${CLEAR_MARKS}
      ${ifTunnel(`-A cali-PREROUTING -p udp --dport ${VXLAN_PORT} -j NOTRACK`)}
      -A cali-PREROUTING -i cali+ -j MARK --set-xmark ${FROM_WORKLOAD}
      -A cali-PREROUTING -m mark --mark ${FROM_WORKLOAD} -j cali-rpf-skip
      -A cali-PREROUTING -m mark --mark ${FROM_WORKLOAD} -m rpfilter --validmark --invert -j DROP
      -A cali-PREROUTING -m mark --mark 0/0x40000 -j cali-from-host-endpoint
      -A cali-PREROUTING ${ACCEPTED} -j ACCEPT
      -A cali-OUTPUT ${CLEAR_MARKS}
      -A cali-OUTPUT -j cali-to-host-endpoint
      ${ifTunnel(`-A cali-OUTPUT -p udp --dport ${VXLAN_PORT} -j NOTRACK`)}
      -A cali-OUTPUT ${ACCEPTED} -j ACCEPT`,

    mangle: `
      ${hostEndpoints}
      ${hooks('mangle')}
      -A cali-PREROUTING -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT
      -A cali-PREROUTING ${ACCEPTED} -j ACCEPT
      -A cali-PREROUTING -j cali-from-host-endpoint
      -A cali-PREROUTING ${ACCEPTED} -j ACCEPT
      -A cali-POSTROUTING ${ACCEPTED} -j RETURN
      -A cali-POSTROUTING ${CLEAR_MARKS}
      -A cali-POSTROUTING -m conntrack --ctstate DNAT -j cali-to-host-endpoint
      -A cali-POSTROUTING ${ACCEPTED} -j RETURN`,

    nat: `
      ${chains('cali-POSTROUTING', 'cali-fip-dnat', 'cali-fip-snat', 'cali-nat-outgoing')}
      ${hooks('nat')}
      -A POSTROUTING -j cali-POSTROUTING
      -A cali-PREROUTING -j cali-fip-dnat
      -A cali-OUTPUT -j cali-fip-dnat
      -A cali-POSTROUTING -j cali-fip-snat
      -A cali-POSTROUTING -j cali-nat-outgoing
      ${ifTunnel(`-A cali-POSTROUTING -o ${tunnel} -m addrtype ! --src-type LOCAL --limit-iface-out -m addrtype --src-type LOCAL -j MASQUERADE --random-fully`)}
      -A cali-nat-outgoing ${inSet('masq-ipam-pools', family, 'src')} -m set ! --match-set ${setName('all-ipam-pools')(family)} dst -j MASQUERADE --random-fully`,

    filter: `
      ${hostEndpoints}
      ${chains('cali-from-hep-forward', 'cali-to-hep-forward', 'cali-cidr-block')}
      ${chains('cali-from-wl-dispatch', 'cali-to-wl-dispatch', 'cali-wl-to-host')}
      ${chains('cali-pri-kns.default', 'cali-pro-kns.default')}
      ${hooks('filter')}
      -A FORWARD ${ACCEPTED} -j ACCEPT
      -A FORWARD ${SET_ACCEPTED}

      ${ifTunnel(`
        -A cali-INPUT ${outer} ${inSet('all-vxlan-net', family, 'src')} -m addrtype --dst-type LOCAL -j ACCEPT
        -A cali-INPUT ${outer} -m addrtype --dst-type LOCAL -j DROP`)}
      -A cali-INPUT -i cali+ -g cali-wl-to-host
      -A cali-INPUT ${ACCEPTED} -j ACCEPT
      -A cali-INPUT ${CLEAR_MARKS}
      -A cali-INPUT -j cali-from-host-endpoint
      -A cali-INPUT ${ACCEPTED} -j ACCEPT
      ${lines(routerIcmp, (type) => `-A cali-wl-to-host -p ipv6-icmp --icmpv6-type ${type} -j ACCEPT`)}
      -A cali-wl-to-host -j cali-from-wl-dispatch
      -A cali-wl-to-host -j ACCEPT

      -A cali-FORWARD -j MARK --set-xmark 0/0xe0000
      -A cali-FORWARD -m mark --mark 0/0x10000 -j cali-from-hep-forward
      -A cali-FORWARD -i cali+ -j cali-from-wl-dispatch
      -A cali-FORWARD -o cali+ -j cali-to-wl-dispatch
      -A cali-FORWARD -j cali-to-hep-forward
      -A cali-FORWARD -j cali-cidr-block
      -A cali-from-wl-dispatch -j DROP
      -A cali-to-wl-dispatch -j DROP
      -A cali-pri-kns.default ${SET_ACCEPTED}
      -A cali-pro-kns.default ${SET_ACCEPTED}

      -A cali-OUTPUT ${ACCEPTED} -j ACCEPT
      -A cali-OUTPUT -o cali+ -j RETURN
      ${ifTunnel(`-A cali-OUTPUT ${outer} -m addrtype --src-type LOCAL ${inSet('all-vxlan-net', family, 'dst')} -j ACCEPT`)}
      -A cali-OUTPUT ${CLEAR_MARKS}
      -A cali-OUTPUT -m conntrack ! --ctstate DNAT -j cali-to-host-endpoint
      -A cali-OUTPUT ${ACCEPTED} -j ACCEPT`,
  };
}

/** A policy's rules, in order: each is a match, and whether it allows or denies. */
export type PolicyRules = readonly (readonly [match: string, action: 'allow' | 'deny'])[];

export function policyChain(chain: string, rules: PolicyRules): string {
  const render = ([match, action]: PolicyRules[number]): string =>
    action === 'deny'
      ? `-A ${chain} ${match} -j DROP`
      : `-A ${chain} ${match} ${SET_ACCEPTED}\n-A ${chain} ${ACCEPTED} -j RETURN`;
  return `${chains(chain)}\n${lines(rules, render)}`;
}

interface Endpoint {
  /** The chain of the policy or profile that decides. */
  readonly policy: string;
  /** Rules that come before the policy, without the chain's name. */
  readonly first?: readonly string[];
  /** Pre-DNAT policy leaves what it does not match to the filter table. */
  readonly otherwise?: 'DROP' | 'RETURN';
}

/** One direction of a workload or host endpoint. */
export function endpointChain(chain: string, endpoint: Endpoint): string {
  const { policy, first = [], otherwise = 'DROP' } = endpoint;
  return `
    ${chains(chain)}
    -A ${chain} -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT
    -A ${chain} -m conntrack --ctstate INVALID -j DROP
    -A ${chain} -j MARK --set-xmark 0/0x30000
    ${lines(first, (rule) => `-A ${chain} ${rule}`)}
    -A ${chain} -m mark --mark 0/0x20000 -j ${policy}
    -A ${chain} ${ACCEPTED} -j RETURN
    -A ${chain} -j ${otherwise}`;
}
