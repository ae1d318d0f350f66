// A rollout beside the real kube-proxy in IPVS mode: shadow mode, the take-over and the way back, with
// every request counted. Each test goes on from where the one before left off.
import assert from 'node:assert/strict';
import { test } from 'node:test';
import { eventually, run } from '../../lab/index.ts';
import { startGuestLab } from './guest-lab.ts';
import { hold, SLOWLY, waysVia } from './ways.ts';

const OTHERS_SERVER = '203.0.113.1:80';
const OWN_PORT = '127.0.0.1:10266';

await run(['modprobe', '--all', 'ip_vs_rr', 'dummy']);
const lab = await startGuestLab();
const [node, other] = lab.nodes;
const [pod, backend, outsider] = await Promise.all([
  lab.addPod('pod', node),
  lab.addPod('backend', other),
  lab.addOutsider('outsider', node),
]);
const [web, idle] = await Promise.all([
  lab.expose('web', { backends: [backend] }),
  lab.expose('idle', { backends: [pod] }),
]);
const ways = waysVia(node, pod, web, outsider);

const ipvs = () => node.run(['ipvsadm', '--save', '--numeric']);
// An entry takes the timeout that is in force at its latest packet.
const setUdpTimeout = (seconds) => node.run(['ipvsadm', '--set', '0', '0', `${seconds}`]);
const logs = (pattern) => node.holdfast.daemon.waitForOutput(pattern);
const label = (mode) =>
  lab.controlPlane.api.patch(
    { apiVersion: 'v1', kind: 'Node', metadata: { name: node.name } },
    { metadata: { labels: { 'holdfast.io/mode': mode } } },
  );

async function judged() {
  const { body } = await node.get(`http://${OWN_PORT}/metrics`);
  const samples = body.matchAll(/^holdfast_shadow_connections_total\{result="(\w+)"} (\d+)$/gm);
  return Object.fromEntries([...samples].map(([, result, count]) => [result, Number(count)]));
}

async function withoutLoss(disturb) {
  const loads = await Promise.all(
    [pod, node, outsider].map((client) => {
      const targets = ways.filter(({ host }) => host === client).map(({ target }) => target);
      return client.startLoad(targets, { ...SLOWLY, intervalMs: 3000, limitMs: 2_400_000 });
    }),
  );
  let reports;
  try {
    await disturb();
    await Promise.all(loads.map((load) => load.advance(8)));
  } finally {
    reports = await Promise.all(loads.map((load) => load.stop()));
  }
  assert.deepEqual(
    reports.flatMap(({ failures }) => failures),
    [],
  );
}

test('shadow mode agrees with IPVS', async () => {
  node.kubeProxy.mode = 'ipvs';
  // Short, since a virtual server stays for as long as it has a connection.
  node.kubeProxy.launch(['--ipvs-udp-timeout=10s', '--ipvs-tcpfin-timeout=1s']);
  await lab.synced();
  assert.ok((await ipvs()).includes(web.clusterIPs.IPv4));
  node.holdfast.launch([
    '--default-mode=shadow',
    `--probe-bind-address=${OWN_PORT}`,
    '--max-flows=4096',
  ]);
  await logs(/Standing by/);

  const before = (await judged()).agreed;
  await (await hold(ways, backend)).close();
  await eventually(async () => {
    const { agreed, disagreed } = await judged();
    assert.ok(agreed + disagreed >= before + ways.length, `only ${agreed - before} agreements`);
  });
  assert.equal((await judged()).disagreed, 0, node.holdfast.output());
});

test('the take-over loses no request, and leaves nothing of IPVS once it is idle', async () => {
  // However slow the machine, the held sockets must not look idle.
  await setUdpTimeout(3600);
  const held = await hold(ways, backend);
  await setUdpTimeout(10);
  await withoutLoss(async () => {
    await label('active');
    await logs(/Serving beside kube-proxy/);
    // Only the held sockets still use IPVS.
    await setUdpTimeout(3600);
    await held.check();
    await node.kubeProxy.stop();
    await node.run(['ipvsadm', '--add-service', '--tcp-service', OTHERS_SERVER]);
    await logs(/Removed kube-proxy's leftovers/);
    assert.ok((await ipvs()).includes(web.clusterIPs.IPv4), 'a server in use stays');
    assert.ok(!(await ipvs()).includes(idle.clusterIPs.IPv4), 'an idle server goes');
    // As after half a minute's silence: conntrack has forgotten what IPVS still knows.
    for (const address of Object.values(web.clusterIPs))
      await node.run(['conntrack', '--delete', '--proto=udp', `--orig-dst=${address}`]);
    await setUdpTimeout(10);
    await held.check();

    await held.close();
    await eventually(
      async () => {
        assert.match(await ipvs(), new RegExp(`^-A -t ${OTHERS_SERVER} .*\n$`));
        assert.doesNotMatch(await node.ip('link show'), /kube-ipvs0/);
        assert.equal(await node.run(['ipset', 'list', '-name']), '');
      },
      { intervalMs: 200 },
    );
  });
});

test('the way back to IPVS loses no request and no connection', async () => {
  const held = await hold(ways, backend);
  await withoutLoss(async () => {
    await label('off');
    node.kubeProxy.launch();
    await logs(/Changed the mode.*off/);
    await held.check();
  });
  assert.doesNotMatch(await node.run(['nft', 'list', 'tables']), /holdfast/);
  const connections = await node.run(['ipvsadm', '--list', '--connection', '--numeric']);
  assert.ok(connections.includes(web.clusterIPs.IPv4), connections);
  await held.close();
});
