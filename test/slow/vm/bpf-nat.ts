// BPF NAT on the guest's kernel, from a node with no netfilter to XDP.
import assert from 'node:assert/strict';
import { existsSync, readdirSync } from 'node:fs';
import { release } from 'node:os';
import { join } from 'node:path';
import { test } from 'node:test';
import { builtFile } from '../../../src/datapath/bpf/addon.ts';
import { Outcome } from '../../../src/datapath/maps/layout.gen.ts';
import { everyWay, withPins } from '../../lab/agent.ts';
import { talkOn } from '../../lab/fast-path/index.ts';
import { FAMILIES, run, waitFor } from '../../lab/index.ts';
import { routeNatively } from '../../lab/networks/style.ts';
import { assertResult } from '../../lab/packets/ways.ts';
import { checkSctp, far, hold, lab, near, node1, outsider } from './scene.ts';
import { pod1, pod2, SERIES, SLOWLY, waysVia } from './scene.ts';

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

test('real SCTP associations pass through a Service that changes the port', checkSctp);

test('connections survive a move to another flow table, and then XDP forwards them', async () => {
  const held = await hold(waysVia(node1, pod1, far), pod2);
  await node1.holdfast.stop();
  await node1.holdfast.start(['--take-over=off', '--max-flows=4096', '--nat=bpf', '--xdp=native']);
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
