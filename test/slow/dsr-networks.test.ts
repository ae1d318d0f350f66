// Direct server return on each kind of network. The second node uses BPF NAT.
import assert from 'node:assert/strict';
import { test } from 'node:test';
import {
  assertKept,
  assertSeesClient,
  balancerOf,
  connectMany,
  exposeDirectly,
  PATIENT_WITH_UDP,
  untilRelaying,
} from '../lab/dsr.ts';
import { addAddresses, addRoutes, hostIn, Lab, onNetwork } from '../lab/index.ts';
import { addBridge } from '../lab/links.ts';

const NETWORKS = ['vxlan', 'bridge', 'tun', 'flannel', 'calico', 'calico-vxlan', 'k3s', 'gke'];
const OTHER_LAN = { IPv4: '192.168.51.0/24', IPv6: 'fd00:51::/64' };

/** Puts the router between the second node and the first. */
async function moveToOtherSubnet({ router, nodes: [node1, node2] }) {
  const [gateway, address] = [hostIn(OTHER_LAN, 254), hostIn(OTHER_LAN, 12)];
  await router.ip(
    addBridge('lan2'),
    `link set ${router.portOf([node2, 'eth0'])} master lan2`,
    ...addAddresses('lan2', onNetwork(gateway, OTHER_LAN)),
    ...addRoutes(node2.podCidrs, address),
  );
  await node1.ip(...addRoutes(node2.podCidrs, router.address));
  await node2.ip(
    'address flush dev eth0 scope global',
    ...addAddresses('eth0', onNetwork(address, OTHER_LAN)),
    ...addRoutes('default', gateway),
    ...addRoutes(node1.podCidrs, gateway),
  );
  return { address };
}

async function check(t, network, rearrange = ({ nodes }) => nodes[1]) {
  const lab = await Lab.start({ network, source: 'manifests', proxy: 'none' });
  t.after(() => lab.stop());
  const [node1, node2] = lab.nodes;
  const [a, b, c, outsider] = await Promise.all([
    lab.addPod('a', node1),
    lab.addPod('b', node2),
    lab.addPod('c', node1),
    lab.addOutsider('outsider'),
  ]);
  const second = await rearrange(lab);
  await Promise.all([
    node1.useProxy('holdfast', PATIENT_WITH_UDP),
    node2.useProxy('holdfast', ['--nat=bpf', ...PATIENT_WITH_UDP]),
  ]);

  const service = await exposeDirectly(lab, 'web', {});
  const targets = balancerOf(service);
  for (const [backend, entry] of [
    [b, node1],
    [a, second],
  ]) {
    await Promise.all([service.update({ backends: [backend] }), outsider.routeVia(entry)]);
    await untilRelaying(lab.nodes, service, { backends: 1 });
    for (const target of targets) {
      for (const bytes of target.protocol === 'TCP' ? [10, 300_000] : [10, 1340])
        await assertSeesClient(outsider, target, bytes);
    }
  }

  await service.update({ backends: [a, b] });
  await untilRelaying(lab.nodes, service, { backends: 2 });
  const connections = await connectMany(
    outsider,
    targets.filter(({ protocol }) => protocol === 'TCP'),
    16,
  );
  assert.equal(new Set(connections.map(({ first }) => first.backend)).size, 2);
  await service.update({ backends: [a, b, c] });
  await untilRelaying(lab.nodes, service, { backends: 3 });
  for (const entry of [node1, second]) {
    await outsider.routeVia(entry);
    await assertKept(connections, 20_000);
  }
}

for (const network of NETWORKS) test(network, (t) => check(t, network));
test('the AWS VPC network, with its source checks off', (t) =>
  check(t, 'aws-vpc', async ({ router, nodes }) => {
    await router.nft('delete table bridge source_check');
    return nodes[1];
  }));
test('nodes on different subnets', (t) => check(t, 'routed', moveToOtherSubnet));
