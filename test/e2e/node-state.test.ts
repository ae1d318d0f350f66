// One node state that needs netfilter NAT. The others are in test/slow.
import { test } from 'node:test';
import { assertMatchesKubeProxy, hostEndpointCases } from '../lab/differential/index.ts';
import { networkPolicyCases, nodeSocketCases, startScene } from '../lab/differential/index.ts';

test('Calico with VXLAN, NetworkPolicy and pre-DNAT policy', async (t) => {
  const { scene, table } = await startScene(t, { network: 'calico-vxlan' });
  const rows = await hostEndpointCases(scene, table);
  const policyCases = await networkPolicyCases(scene, table);
  const cases = [...rows, ...nodeSocketCases(scene, rows), ...policyCases];
  await assertMatchesKubeProxy(t, scene, cases, { nat: 'netfilter', modes: ['iptables'] });
});
