// One table of requests, sent through the real kube-proxy and then through Holdfast.
import assert from 'node:assert/strict';
import { test } from 'node:test';
import { compareProxies, exposeTable, setScene } from '../lab/differential/index.ts';
import { ControlPlane, IS_FULL, Lab, LAN } from '../lab/index.ts';

const source = await ControlPlane.start();

// Each run starts four proxies, so most settings ride along with a network that suits them.
const QUICK = [
  { network: 'routed' },
  { network: 'bridge', offloads: false },
  { network: 'tun', mode: 'nftables' },
];
const MORE = [
  { network: 'routed', flags: ['--cluster-cidr='] },
  { network: 'routed', flags: ['--masquerade-all', `--nodeport-addresses=${LAN.IPv4}`] },
  { network: 'bridge-no-netfilter' },
  { network: 'vxlan' },
  { network: 'two-uplinks', flags: ['--detect-local-mode=NodeCIDR'] },
  {
    network: 'cni-ptp',
    flags: ['--detect-local-mode=InterfaceNamePrefix', '--pod-interface-name-prefix=veth'],
  },
  {
    network: 'cni-bridge',
    flags: ['--detect-local-mode=BridgeInterface', '--pod-bridge-interface=cni0'],
  },
];

for (const { network, mode = 'iptables', flags = [], offloads } of [
  ...QUICK,
  ...(IS_FULL ? MORE : []),
]) {
  test(`Holdfast matches kube-proxy on ${[network, mode, ...flags].join(' ')}`, async (t) => {
    const lab = await Lab.start({ network, source, offloads, proxy: 'none' });
    t.after(() => lab.stop());
    const scene = await setScene(lab);
    const table = await exposeTable(scene);

    const differences = await compareProxies(scene, table, {
      useKubeProxy: () => lab.useProxy(mode, flags),
      useHoldfast: () => lab.useProxy('holdfast', [`--proxy-mode=${mode}`, ...flags]),
    });
    assert.equal(differences.length, 0, differences.join('\n'));
  });
}
