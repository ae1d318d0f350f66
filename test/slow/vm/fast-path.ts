// The fast path on the guest's kernel: tunnels over a virtio card, to a node that has no proxy.
import assert from 'node:assert/strict';
import { readFileSync, writeFileSync } from 'node:fs';
import { test } from 'node:test';
import { checkBatches } from '../../lab/fast-path/cards.ts';
import { crossings, speedUp, talkOn } from '../../lab/fast-path/index.ts';
import { addAddresses, addRoutes, eventually, FAMILIES, LAN, onNetwork } from '../../lab/index.ts';
import { hostIn, ROUTER_ADDRESS, run, SERVER_PORT, TRANSPORTS, udp } from '../../lab/index.ts';
import { vxlan } from '../../lab/networks/vxlan.ts';
import { kernelCount } from '../../lab/packets/conditions.ts';
import { startGuestLab } from './guest-lab.ts';

const SLOWLY = { timeoutMs: 120_000 };

const keys = [];
for (const file of ['/run/wg1.key', '/run/wg2.key']) {
  writeFileSync(file, await run(['wg', 'genkey']), { mode: 0o600 });
  keys.push({
    file,
    public: (await run(['wg', 'pubkey'], { input: readFileSync(file, 'utf8') })).trim(),
  });
}

/** Each makes a device that leads to the peer, and returns its name. */
const TUNNELS = {
  // As Calico does it: one device for all peers, which the route's gateway tells apart.
  ipip: () => 'tunl0',
  async geneve(node, peer) {
    await node.ip(
      `link add gnv0 address 02:f2:00:00:00:0${node.number} type geneve id 1 remote ${peer.address.IPv4}`,
      `neigh add ${peer.address.IPv4} lladdr 02:f2:00:00:00:0${peer.number} dev gnv0`,
    );
    return 'gnv0';
  },
  async wireguard(node, peer) {
    const [own, other] = [node, peer].map(({ number }) => keys[number - 1]);
    await node.ip('link add wg0 type wireguard');
    await node.run([
      ...`wg set wg0 listen-port 51820 private-key ${own.file} peer ${other.public}`.split(' '),
      ...`endpoint ${peer.address.IPv4}:51820 allowed-ips ${peer.podCidrs.IPv4}`.split(' '),
    ]);
    return 'wg0';
  },
};

const lab = await startGuestLab();
const { nodes, router } = lab;
const [node1, node2] = nodes;

// The two spare cards are wired to each other.
await run(['ip', 'link', 'set', 'eth1', 'netns', node1.netns]);
await run(['ip', 'link', 'set', 'eth2', 'netns', router.netns]);
await router.ip('link set eth2 up master lan');
await node1.ip(
  'link delete eth0',
  'link set eth1 name eth0',
  'link set eth0 up',
  ...addAddresses('eth0', onNetwork(node1.address, LAN), 'nodad'),
  ...addRoutes('default', ROUTER_ADDRESS),
);
for (const node of nodes) await vxlan.setUp(node, router);
for (const [node, peer] of [nodes, nodes.toReversed()]) {
  // Linux 6.1 refuses an on-link gateway of IPv6 that another device has a route to.
  await node.ip(`route replace ${peer.podCidrs.IPv6} dev flannel.1`);
  await vxlan.join(node, peer);
}
const [client, far] = [await lab.addPod('client', node1), await lab.addPod('far', node2)];
for (const pod of [client, far]) await pod.ip('link set eth0 mtu 1450');
await node1.holdfast.start(['--take-over=off', '--max-flows=4096']);
const service = await lab.expose('far', { backends: [far] });

/** `outer` is as for `speedUp`. */
async function checkFlow(protocol, family, outer = 0) {
  const connection = await client.connect(service.clusterIP(protocol, family), SLOWLY);
  await eventually(() => speedUp([node1], talkOn(connection, SLOWLY), protocol, outer));
  await talkOn(connection, { ...SLOWLY, bytes: protocol === 'TCP' ? 300_000 : 1200 })(2);
  await connection.close();
  for (const host of [client, far, ...nodes])
    assert.equal(await kernelCount(host, /InCsumErrors$|InHdrErrors$/), 0, host.name);
}

test('flows leave the stack, with their data intact', async () => {
  for (const protocol of TRANSPORTS) {
    // Before Linux 6.3, only the kernel's device can take IPv6 out of a tunnel over IPv4.
    for (const family of process.env.SERIES === '6.1' ? ['IPv4'] : FAMILIES) {
      await checkFlow(protocol, family);
    }
  }
});

test('so do short connections and answers', async () => {
  for (const [protocol, most] of [
    ['TCP', 5],
    ['UDP', 1.5],
  ]) {
    const ask = async (count) => {
      while (count-- > 0)
        assert.equal((await client.probe(service.clusterIP(protocol), SLOWLY)).backend, 'far');
    };
    await eventually(async () => {
      const [seen] = await crossings([node1], ask);
      assert.ok(seen < most, `${protocol}: ${seen}`);
    });
  }
});

test('UDP batches arrive whole and in order', async (t) => {
  await checkBatches(t, lab, { nodes: [node1], client, far }, 5);
});

test('a rule of legacy ebtables keeps flows on the stack', async (t) => {
  const connection = await client.connect(service.clusterIP('UDP'), SLOWLY);
  const talk = talkOn(connection, SLOWLY);
  await eventually(() => speedUp([node1], talk));
  await run(['modprobe', 'ebtable_filter']);
  await node1.run('ebtables-legacy -A INPUT -j ACCEPT'.split(' '));
  t.after(() => node1.run(['ebtables-legacy', '-F']));
  await eventually(async () => {
    const { body } = await node1.get('http://127.0.0.1:10249/metrics');
    assert.match(body, /cause="ebtables-legacy has rules/);
  });
  assert.ok((await crossings([node1], talk))[0] >= 2);
});

test('so does IPVS', async (t) => {
  await run(['modprobe', '--all', 'ip_vs', 'ip_vs_rr']);
  const [virtual, real] = [`${node1.address.IPv4}:7000`, `${far.address.IPv4}:${SERVER_PORT}`];
  await node1.run(`ipvsadm -A -u ${virtual} -s rr`.split(' '));
  await node1.run(`ipvsadm -a -u ${virtual} -r ${real} -m`.split(' '));
  t.after(() => node1.run(['ipvsadm', '--clear']));
  await checkFlow('UDP', 'IPv4');
  const talk = talkOn(await client.connect(udp(node1.address.IPv4, 7000), SLOWLY), SLOWLY);
  await talk(200);
  assert.ok((await crossings([node1], talk))[0] >= 2);
});

for (const [kind, addDevice] of Object.entries(TUNNELS)) {
  test(`flows leave the stack up to ${kind}’s device, and from it`, async () => {
    await run(['modprobe', kind]);
    for (const [node, peer] of [nodes, nodes.toReversed()]) {
      const device = await addDevice(node, peer);
      const via = kind === 'wireguard' ? '' : `via ${peer.address.IPv4} onlink`;
      await node.ip(
        `link set ${device} mtu 1450 up`,
        `address add ${hostIn(node.podCidrs, 0).IPv4} dev ${device}`,
        `route replace ${peer.podCidrs.IPv4} dev ${device} ${via}`,
      );
    }
    // IPIP's outer packets are neither TCP nor UDP, and are not counted.
    for (const protocol of TRANSPORTS) await checkFlow(protocol, 'IPv4', kind === 'ipip' ? 0 : 1);
  });
}
