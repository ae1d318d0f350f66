// k3s: flannel, and kube-router's NetworkPolicy controller, which gives every pod a chain.
// Upstream: cloudnativelabs/kube-router, pkg/controllers/netpol.
import type { Family } from '../../../src/net/address.ts';
import { SERVICE_CIDRS } from '../addresses.ts';
import { SERVER_PORT } from '../host.ts';
import { addToSet, chains, iptables, lines, moveToTop } from '../iptables.ts';
import type { NetworkPolicy, NetworkStyle } from '../networks/style.ts';
import type { Pod } from '../node.ts';
import { flannel } from './flannel.ts';

const HOOKS = ['INPUT', 'FORWARD', 'OUTPUT'];
const PROTOCOLS = ['tcp', 'udp'];
/** Set when a policy allows the packet, and when a pod's chain has let it pass. */
const [ALLOWED, PASSED] = ['0x10000/0x10000', '0x20000/0x20000'];
const ACCEPT_PASSED = `-m mark --mark ${PASSED} -j ACCEPT`;
const NEIGHBOUR_DISCOVERY = ['neighbour-solicitation', 'neighbour-advertisement'];

const DIRECTIONS = [
  { direction: 'ingress', own: '-d', peer: 'src' },
  { direction: 'egress', own: '-s', peer: 'dst' },
] as const;

const firewallOf = (pod: Pod): string => `KUBE-POD-FW-${pod.device}`;
const setOf = (pod: Pod, peer: string) => (family: Family) =>
  `${family === 'IPv6' ? 'inet6:' : ''}KUBE-${peer.toUpperCase()}-${pod.device}`;

export const k3s: NetworkStyle = {
  ...flannel,

  async setUp(node, router) {
    await flannel.setUp(node, router);
    await iptables(node, (family) => ({
      filter: `
        ${chains(...HOOKS.map((hook) => `KUBE-ROUTER-${hook}`))}
        ${chains('KUBE-NWPLCY-DEFAULT', 'KUBE-NWPLCY-COMMON')}
        ${lines(HOOKS, (hook) => `-I ${hook} ${ACCEPT_PASSED}\n-I ${hook} -j KUBE-ROUTER-${hook}`)}
        -A KUBE-ROUTER-INPUT -d ${SERVICE_CIDRS[family]} -j RETURN
        ${lines(PROTOCOLS, (protocol) => `-A KUBE-ROUTER-INPUT -p ${protocol} -m addrtype --dst-type LOCAL -m multiport --dports 30000:32767 -j RETURN`)}
        -A KUBE-NWPLCY-DEFAULT -j MARK --set-xmark ${ALLOWED}
        -A KUBE-NWPLCY-COMMON -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT
        -A KUBE-NWPLCY-COMMON -m conntrack --ctstate INVALID -j DROP
        ${lines(family === 'IPv6' ? NEIGHBOUR_DISCOVERY : [], (type) => `-A KUBE-NWPLCY-COMMON -p ipv6-icmp --icmpv6-type ${type} -j ACCEPT`)}`,
    }));
  },

  async attach(pod) {
    await flannel.attach(pod);
    await isolate(pod, {});
    await iptables(pod.node, (family) => {
      const [from, to] = ['-s', '-d'].map(
        (side) => `${side} ${pod.address[family]} -j ${firewallOf(pod)}`,
      );
      return {
        filter: `
          -A KUBE-ROUTER-FORWARD ${to}
          -A KUBE-ROUTER-OUTPUT ${to}
          -A KUBE-ROUTER-FORWARD -m physdev --physdev-is-bridged ${to}
          ${lines(HOOKS, (hook) => `-A KUBE-ROUTER-${hook} ${from}`)}
          -A KUBE-ROUTER-FORWARD -m physdev --physdev-is-bridged ${from}`,
      };
    });
  },

  isolate,

  resync: (node) =>
    iptables(node, () => ({
      filter: lines(HOOKS, (hook) => moveToTop(hook, `-j KUBE-ROUTER-${hook}`)),
    })),
};

async function isolate(pod: Pod, policy: NetworkPolicy): Promise<void> {
  const [firewall, rules] = [firewallOf(pod), `KUBE-NWPLCY-${pod.device}`];
  const limited = DIRECTIONS.filter(({ direction }) => policy[direction]);
  for (const { direction, peer } of limited) {
    const addresses = (policy[direction] ?? []).map(({ address }) => address);
    await addToSet(pod.node, setOf(pod, peer), addresses);
  }

  await iptables(pod.node, (family) => {
    const address = pod.address[family];
    const matches = limited.flatMap(({ own, peer }) =>
      PROTOCOLS.map(
        (protocol) =>
          `${own} ${address} -m set --match-set ${setOf(pod, peer)(family)} ${peer} ` +
          `-p ${protocol} --dport ${SERVER_PORT}`,
      ),
    );
    return {
      filter: `
        ${chains(firewall, rules)}
        ${lines(matches, (match) => `-A ${rules} ${match} -j MARK --set-xmark ${ALLOWED}`)}
        -A ${firewall} -j KUBE-NWPLCY-COMMON
        -A ${firewall} -d ${address} -m addrtype --src-type LOCAL -j ACCEPT
        ${lines(DIRECTIONS, ({ direction, own }) => `-A ${firewall} ${own} ${address} -j ${policy[direction] ? rules : 'KUBE-NWPLCY-DEFAULT'}`)}
        -A ${firewall} -m mark ! --mark ${ALLOWED} -m limit --limit 10/minute --limit-burst 10 -j NFLOG --nflog-group 100
        -A ${firewall} -m mark ! --mark ${ALLOWED} -j REJECT
        -A ${firewall} -j MARK --set-xmark 0/0x10000
        -A ${firewall} -j MARK --set-xmark ${PASSED}`,
    };
  });
}
