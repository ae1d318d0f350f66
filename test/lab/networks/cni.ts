import { FAMILIES, hostIn, onNetwork } from '../addresses.ts';
import { bridgeNetfilter, waitUntilUp } from '../links.ts';
import type { Pod } from '../node.ts';
import { POD_BRIDGE } from './bridge.ts';
import { joinDirectly, type NetworkStyle, routeNatively } from './style.ts';

const PLUGINS = '/usr/lib/cni';

interface CniResult {
  readonly interfaces: readonly { name: string; sandbox?: string }[];
}

/** Runs a real CNI plugin for the pod, as a container runtime would. */
async function addWith(pod: Pod, type: string, config: object): Promise<CniResult> {
  const output = await pod.node.run([`${PLUGINS}/${type}`], {
    input: JSON.stringify({ cniVersion: '1.0.0', name: 'lab', type, ...config }),
    env: {
      CNI_COMMAND: 'ADD',
      CNI_CONTAINERID: pod.name,
      CNI_NETNS: pod.path,
      CNI_IFNAME: 'eth0',
      CNI_PATH: PLUGINS,
    },
  });
  return JSON.parse(output) as CniResult;
}

/** The real `ptp` or `bridge` plugin, chained with `portmap`. */
export function cniPlugin(type: 'ptp' | 'bridge', mtu = 1500): NetworkStyle {
  const settings = type === 'ptp' ? {} : { bridge: POD_BRIDGE, isGateway: true, hairpinMode: true };
  return {
    async setUp(node, router) {
      await node.sysctl(bridgeNetfilter(true));
      await routeNatively(node, router);
    },

    join: joinDirectly,

    async attach(pod) {
      const { podCidrs } = pod.node;
      const addresses = FAMILIES.map((family) => ({
        address: onNetwork(pod.address, podCidrs)[family],
        gateway: hostIn(podCidrs, 1)[family],
      }));
      const ipam = { type: 'static', addresses, routes: [{ dst: '0.0.0.0/0' }, { dst: '::/0' }] };
      const prevResult = await addWith(pod, type, { ...settings, mtu, ipam });
      await addWith(pod, 'portmap', { prevResult, runtimeConfig: { portMappings: pod.hostPorts } });

      const veth = prevResult.interfaces.find(({ name }) => name.startsWith('veth'));
      if (!veth) throw new Error(`The ${type} plugin made no veth: ${JSON.stringify(prevResult)}`);
      pod.device = veth.name;
      await Promise.all([waitUntilUp([pod.node, pod.device]), waitUntilUp([pod, 'eth0'])]);
      if (type === 'bridge') await waitUntilUp([pod.node, POD_BRIDGE]);
    },
  };
}
