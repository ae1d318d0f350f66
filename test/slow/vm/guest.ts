// The tests that run inside the virtual machine. Starting an agent is slow there, so each test goes
// on from where the one before left off.
import assert from 'node:assert/strict';
import { existsSync, readdirSync } from 'node:fs';
import { release } from 'node:os';
import { join } from 'node:path';
import { test } from 'node:test';
import { builtFile } from '../../../src/datapath/bpf/addon.ts';
import { Outcome } from '../../../src/datapath/maps/layout.gen.ts';
import { everyWay, withPins } from '../../lab/agent.ts';
import { talkOn } from '../../lab/fast-path/index.ts';
import { disableOffloads, eventually, FAMILIES, run, waitFor } from '../../lab/index.ts';
import { routeNatively } from '../../lab/networks/style.ts';
import { assertResult, checkEach } from '../../lab/packets/ways.ts';
import { startGuestLab } from './guest-lab.ts';

const { SERIES } = process.env;
/** Long enough for an emulated machine that is also verifying programs. */
const SLOWLY = { timeoutMs: 120_000 };

const OTHERS_SERVER = '203.0.113.1:80';

const lab = await startGuestLab();
const [node1, node2] = lab.nodes;
const pod1 = await lab.addPod('pod1', node1);
const pod2 = await lab.addPod('pod2', node2);
const outsider = await lab.addOutsider('outsider', node1);
// XDP leaves a packet whose checksum is unfinished to tc.
await disableOffloads([outsider, 'eth0']);
await node1.holdfast.start(['--take-over=off']);
const [far, near] = await Promise.all([
  lab.expose('far', { backends: [pod2] }),
  lab.expose('near', { backends: [pod1] }),
]);

/** From a pod, the node and outside, over TCP and UDP, in both families. */
function waysVia(node, pod, service) {
  const inside = everyWay((...way) => service.clusterIP(...way));
  const outside = everyWay((...way) => service.nodePort(node, ...way));
  const from = (host) => (target) => {
    const name = `${host.name} to ${target.protocol} ${target.address} ${target.port}`;
    return { name, host, target };
  };
  return [...inside.map(from(pod)), ...inside.map(from(node)), ...outside.map(from(outsider))];
}

/** Opens a socket on each way. Returns a check that they, and new ones, reach the backend. */
async function hold(ways, backend) {
  const sockets = await Promise.all(ways.map(({ host, target }) => host.connect(target, SLOWLY)));
  await checkEach(ways, async (_, index) => assertResult(sockets[index].first, backend.name));
  const check = () =>
    checkEach(ways, async ({ host, target }, index) => {
      assertResult(await sockets[index].request(SLOWLY), backend.name, 'the old socket');
      assertResult(await host.probe(target, SLOWLY), backend.name, 'a new socket');
    });
  return { check, close: () => Promise.all(sockets.map((socket) => socket.close())) };
}

const pinned = (...path) => join(node1.holdfast.bpfRoot, 'holdfast', ...path);
const loadsSoFar = () => node1.holdfast.output().match(/Loaded the datapath.*/g) ?? [];
const asksConntrack = async () =>
  /ct_lookup/.test(
    await run([
      'bpftool',
      'prog',
      'dump',
      'xlated',
      'pinned',
      pinned('current/programs/tc_ingress'),
    ]),
  );
const count = (outcome) =>
  withPins(node1, ({ counters }) =>
    counters.getPerCpu(outcome).reduce((sum, { count }) => sum + Number(count), 0),
  );

test('every program loads with nf_conntrack absent', async () => {
  assert.ok(release().startsWith(`${SERIES}.`));
  assert.ok(!existsSync('/sys/module/nf_conntrack'));
  const skeleton = await run(['bpftool', 'gen', 'skeleton', builtFile('holdfast.bpf.o')]);
  const programs = [...skeleton.matchAll(/struct bpf_program \*(\w+);/g)].map(([, name]) => name);
  assert.deepEqual(readdirSync(pinned('current/programs')).sort(), programs.sort());
  assert.equal(await asksConntrack(), false);
});

test(`tc programs attach with ${SERIES === '6.1' ? 'clsact' : 'tcx'}`, async () => {
  const filters = await node1.run(['tc', 'filter', 'show', 'dev', 'eth0', 'ingress']);
  assert.equal(filters.includes('bpf'), SERIES === '6.1');
  assert.equal(
    readdirSync(pinned('links')).some((name) => name.startsWith('tcx-')),
    SERIES !== '6.1',
  );
});

test('traffic of each kind passes, before and after nf_conntrack is loaded', async () => {
  const held = [
    await hold(waysVia(node1, pod1, far), pod2),
    await hold(waysVia(node1, pod1, near), pod1),
  ];
  for (const { check } of held) await check();
  assert.ok(!existsSync('/sys/module/nf_conntrack'));

  const before = loadsSoFar().length;
  for (const node of lab.nodes) await routeNatively(node, lab.router);
  await waitFor('the programs to be loaded again', () => loadsSoFar().length > before);
  assert.ok(await asksConntrack());
  for (const { check } of held) await check();
  for (const { close } of held) await close();
});

test("the node's connected UDP sockets follow a change of backend", async () => {
  const moving = await lab.expose('moving', { backends: [pod1] });
  const sockets = await Promise.all(
    FAMILIES.map((family) => node1.connect(moving.clusterIP('UDP', family), SLOWLY)),
  );
  for (const { first } of sockets) assertResult(first, 'pod1');
  await moving.update({ backends: [pod2] });
  for (const socket of sockets) assertResult(await socket.request(SLOWLY), 'pod2');
});

test('traffic from outside takes the fast path', async () => {
  for (const target of everyWay((...way) => far.nodePort(node1, ...way))) {
    const before = await count(Outcome.SHORT_CUT_TAKEN);
    const socket = await outsider.connect(target, SLOWLY);
    await waitFor(`${JSON.stringify(target)} to take it`, async () => {
      await talkOn(socket, SLOWLY)(40);
      return (await count(Outcome.SHORT_CUT_TAKEN)) > before;
    });
    await talkOn(socket, SLOWLY)(10);
    await socket.close();
  }
});

test('real SCTP associations pass through a Service that changes the port', async () => {
  await run(['modprobe', 'sctp']);
  const ports = [{ name: 'sctp', protocol: 'SCTP', port: 2905, nodePort: 32_000 }];
  const service = await lab.expose('sctp', { backends: [pod2], ports, targetPort: 9000 });
  const socat = (address) => (address.includes(':') ? ['6', `[${address}]`] : ['4', address]);
  for (const family of FAMILIES) {
    const [version, address] = socat(pod2.address[family]);
    const listen = `SCTP${version}-LISTEN:9000,bind=${address},fork`;
    await pod2.spawn(['socat', '-d', '-d', listen, 'PIPE']).waitForOutput(/listening on/);
  }

  const cases = FAMILIES.flatMap((family) =>
    [
      [pod1, service.clusterIPs[family], 2905],
      [node1, service.clusterIPs[family], 2905],
      [outsider, node1.address[family], 32_000],
    ].map(([host, to, port]) => ({ name: `${host.name} to ${to}`, host, family, to, port })),
  );
  // Several packets' worth. The echo ends the client; SCTP cannot close one direction alone.
  const input = 'x'.repeat(4000);
  await checkEach(cases, async ({ host, family, to, port }) => {
    const [version, address] = socat(to);
    // An association announces every address that it is bound to, and NAT cannot follow that.
    const bind = `bind=${socat(host.address[family])[1]}`;
    const connect = `SCTP${version}-CONNECT:${address}:${port},${bind},connect-timeout=120`;
    const command = ['socat', '-T120', 'STDIO,ignoreeof', `${connect},readbytes=${input.length}`];
    assert.equal(await host.run(command, { input }), input);
  });
  for (const host of [pod1, pod2, node1, outsider]) {
    assert.match(await host.run(['cat', '/proc/net/sctp/snmp']), /SctpChecksumErrors\s+0\n/);
  }
});

test('connections survive a move to another flow table, and then XDP forwards them', async () => {
  const held = await hold(waysVia(node1, pod1, far), pod2);
  await node1.holdfast.stop();
  await node1.holdfast.start(['--take-over=off', '--max-flows=4096', '--xdp=native']);
  assert.match(loadsSoFar()[0], /movingFlows\W+true/);
  await held.check();
  await held.close();

  const sentByXdp = async () =>
    Number(/rx_queue_0_xdp_tx: (\d+)/.exec(await node1.run(['ethtool', '-S', 'eth0']))[1]);
  for (const target of everyWay((...way) => far.nodePort(node1, ...way))) {
    const socket = await outsider.connect(target, SLOWLY);
    const before = await sentByXdp();
    await waitFor(`XDP to forward ${JSON.stringify(target)}`, async () => {
      await talkOn(socket, SLOWLY)(40);
      return (await sentByXdp()) > before;
    });
    await socket.close();
  }
  await node1.holdfast.stop();
});

// This costs as much as all the rest, and is no test of the kernel's age: one series is enough.
if (SERIES === '6.12')
  test('it takes over from kube-proxy in IPVS mode with no failed request', takeOverFromIpvs);

async function takeOverFromIpvs() {
  await run(['modprobe', '--all', 'ip_vs_rr', 'dummy']);
  const ipvs = () => node2.run(['ipvsadm', '--save', '--numeric']);
  // An entry takes the timeout that is in force at its latest packet.
  const setUdpTimeout = (seconds) => node2.run(['ipvsadm', '--set', '0', '0', `${seconds}`]);
  node2.kubeProxy.mode = 'ipvs';
  // Short, since a virtual server stays for as long as it has a connection.
  node2.kubeProxy.launch(['--ipvs-udp-timeout=10s', '--ipvs-tcpfin-timeout=1s']);
  await lab.synced();
  assert.ok((await ipvs()).includes(near.clusterIPs.IPv4));

  const ways = waysVia(node2, pod2, near);
  const held = await hold(ways, pod1);
  const loads = await Promise.all(
    [pod2, node2, outsider].map((client) => {
      const targets = ways.filter(({ host }) => host === client).map(({ target }) => target);
      return client.startLoad(targets, { ...SLOWLY, intervalMs: 3000, limitMs: 2_400_000 });
    }),
  );
  let reports;
  try {
    await node2.holdfast.launch().waitForOutput(/Serving beside kube-proxy/);
    await held.check();
    // Only the held sockets still use IPVS. However slow the machine, they must not look idle.
    await setUdpTimeout(3600);
    await held.check();
    await node2.kubeProxy.stop();
    await node2.run(['ipvsadm', '--add-service', '--tcp-service', OTHERS_SERVER]);
    await node2.holdfast.daemon.waitForOutput(/Removed kube-proxy's leftovers/);
    assert.ok((await ipvs()).includes(near.clusterIPs.IPv4), 'a server in use stays');
    assert.ok(!(await ipvs()).includes(far.clusterIPs.IPv4), 'an idle server goes');
    // As after half a minute's silence: conntrack has forgotten what IPVS still knows.
    for (const address of Object.values(near.clusterIPs))
      await node2.run(['conntrack', '--delete', '--proto=udp', `--orig-dst=${address}`]);
    await setUdpTimeout(10);
    await held.check();

    await held.close();
    await eventually(
      async () => {
        assert.match(await ipvs(), new RegExp(`^-A -t ${OTHERS_SERVER} .*\n$`));
        assert.doesNotMatch(await node2.ip('link show'), /kube-ipvs0/);
        assert.equal(await node2.run(['ipset', 'list', '-name']), '');
      },
      { intervalMs: 200 },
    );
    await Promise.all(loads.map((load) => load.advance(8)));
  } finally {
    reports = await Promise.all(loads.map((load) => load.stop()));
  }
  assert.deepEqual(
    reports.flatMap(({ failures }) => failures),
    [],
  );
}
