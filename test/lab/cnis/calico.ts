// Calico with the iptables data plane, one IP pool for each family, and outgoing NAT.
import { both, CLUSTER_CIDRS } from '../addresses.ts';
import { SERVER_PORT } from '../host.ts';
import { addToSet, iptables, lines, moveToTop } from '../iptables.ts';
import { attachRouted } from '../networks/routed.ts';
import { joinDirectly, type NetworkPolicy, type NetworkStyle } from '../networks/style.ts';
import type { Pod } from '../node.ts';
import { endpointChain, HOOKS, inSet, policyChain } from './calico-rules.ts';
import { setName, staticChains, VXLAN_PORT } from './calico-rules.ts';
import { type Overlay, vxlanOverlay } from './overlay.ts';

type Encapsulation = 'none' | 'vxlan';

const OVERLAYS: Record<Encapsulation, Overlay> = {
  none: { mtu: 1500, setUp: () => Promise.resolve(), join: joinDirectly },
  vxlan: vxlanOverlay({ IPv4: 'vxlan.calico', IPv6: 'vxlan-v6.calico' }, 4096, VXLAN_PORT),
};

const NO_TUNNELS = [`-p udp -m multiport --dports ${VXLAN_PORT} -j DROP`, '-p 4 -j DROP'];
const DIRECTIONS = [
  { direction: 'ingress', chain: 'tw', policy: 'pi', profile: 'pri', peer: 'src', first: [] },
  {
    direction: 'egress',
    chain: 'fw',
    policy: 'po',
    profile: 'pro',
    peer: 'dst',
    first: NO_TUNNELS,
  },
] as const;

export function calico(encapsulation: Encapsulation): NetworkStyle {
  const overlay = OVERLAYS[encapsulation];
  return {
    async setUp(node) {
      await overlay.setUp(node);
      await node.ip(...both(node.podCidrs).map((block) => `route add blackhole ${block}`));
      await addToSet(node, setName('all-ipam-pools'), [CLUSTER_CIDRS]);
      await addToSet(node, setName('masq-ipam-pools'), [CLUSTER_CIDRS]);
      await addToSet(node, setName('all-vxlan-net'), [node.address]);
      await iptables(node, (family) => staticChains(family, overlay.devices?.[family]));
    },

    async join(node, peer) {
      await overlay.join(node, peer);
      await addToSet(node, setName('all-vxlan-net'), [peer.address]);
    },

    async attach(pod) {
      const device = (pod.device = pod.device.replace('veth', 'cali'));
      await attachRouted(pod, overlay.mtu);
      await pod.node.ip(`link set ${device} address ee:ee:ee:ee:ee:ee`);
      await pod.node.sysctl({ [`net.ipv4.conf.${device}.route_localnet`]: 1 });
      await isolate(pod, {});
      await iptables(pod.node, () => ({
        filter: `
          -I cali-from-wl-dispatch -i ${device} -g cali-fw-${device}
          -I cali-to-wl-dispatch -o ${device} -g cali-tw-${device}`,
      }));
    },

    isolate,

    resync: (node) =>
      iptables(node, () =>
        Object.fromEntries(
          Object.entries(HOOKS).map(([table, hooks]) => [
            table,
            lines(hooks, (hook) => moveToTop(hook, `-j cali-${hook}`)),
          ]),
        ),
      ),
  };
}

/** A direction with no policy gets the namespace's profile, which allows everything. */
async function isolate({ node, device }: Pod, allowed: NetworkPolicy): Promise<void> {
  for (const { direction, chain, policy, profile, peer, first } of DIRECTIONS) {
    const endpoint = `cali-${chain}-${device}`;
    const peers = allowed[direction]?.map(({ address }) => address);
    if (!peers) {
      const filter = endpointChain(endpoint, { policy: `cali-${profile}-kns.default`, first });
      await iptables(node, () => ({ filter }));
      continue;
    }

    const [selector, name] = [`s:${policy}-${device}`, `cali-${policy}-${device}`];
    await addToSet(node, setName(selector), peers);
    await iptables(node, (family) => {
      const rules = ['tcp', 'udp'].map((protocol) => {
        const port = `-m multiport --dports ${SERVER_PORT}`;
        return [`-p ${protocol} ${inSet(selector, family, peer)} ${port}`, 'allow'] as const;
      });
      return {
        filter: policyChain(name, rules) + endpointChain(endpoint, { policy: name, first }),
      };
    });
  }
}
