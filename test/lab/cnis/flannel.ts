// flannel's VXLAN back end, with the real bridge and portmap plugins.
// Upstream: flannel-io/flannel, pkg/trafficmngr/iptables/iptables.go.
import { CLUSTER_CIDRS } from '../addresses.ts';
import { chains, iptables } from '../iptables.ts';
import { bridgeNetfilter } from '../links.ts';
import { cniPlugin } from '../networks/cni.ts';
import type { NetworkStyle } from '../networks/style.ts';
import type { LabNode } from '../node.ts';
import { vxlanOverlay } from './overlay.ts';

export const FLANNEL_PORT = 8472;

const MULTICAST = { IPv4: '224.0.0.0/4', IPv6: 'ff00::/8' };
const overlay = vxlanOverlay({ IPv4: 'flannel.1', IPv6: 'flannel-v6.1' }, 1, FLANNEL_PORT);

export const flannel: NetworkStyle = {
  ...cniPlugin('bridge', overlay.mtu),

  async setUp(node) {
    await node.sysctl(bridgeNetfilter(true));
    await overlay.setUp(node);
    await ensureRules(node);
  },

  async join(node, peer) {
    await overlay.join(node, peer);
  },

  resync: ensureRules,
};

/** flannel puts its rules back every few seconds, as it must after firewalld has flushed them. */
async function ensureRules(node: LabNode): Promise<void> {
  if ((await node.run(['iptables-save'])).includes('-j FLANNEL-POSTRTG')) return;
  await iptables(node, (family) => {
    const [cluster, own] = [CLUSTER_CIDRS[family], node.podCidrs[family]];
    return {
      nat: `
          ${chains('FLANNEL-POSTRTG')}
          -A POSTROUTING -j FLANNEL-POSTRTG
          -A FLANNEL-POSTRTG -m mark --mark 0x4000/0x4000 -j RETURN
          -A FLANNEL-POSTRTG -s ${own} -d ${cluster} -j RETURN
          -A FLANNEL-POSTRTG -s ${cluster} -d ${own} -j RETURN
          -A FLANNEL-POSTRTG ! -s ${cluster} -d ${own} -j RETURN
          -A FLANNEL-POSTRTG -s ${cluster} ! -d ${MULTICAST[family]} -j MASQUERADE --random-fully
          -A FLANNEL-POSTRTG ! -s ${cluster} -d ${cluster} -j MASQUERADE --random-fully`,
      filter: `
          ${chains('FLANNEL-FWD')}
          -A FORWARD -j FLANNEL-FWD
          -A FLANNEL-FWD -s ${cluster} -j ACCEPT
          -A FLANNEL-FWD -d ${cluster} -j ACCEPT`,
    };
  });
}
