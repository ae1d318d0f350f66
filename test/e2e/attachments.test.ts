import assert from 'node:assert/strict';
import { existsSync, readdirSync, rmSync } from 'node:fs';
import { test } from 'node:test';
import { setTimeout as sleep } from 'node:timers/promises';
import { Outcome } from '../../src/datapath/maps/layout.gen.ts';
import { countOf } from '../../src/datapath/observe/counters.ts';
import { eventually, Lab, tcp, waitFor } from '../lab/index.ts';
import { everyWay, metric, withoutLoss, withPins } from '../lab/agent.ts';
import { killedAt } from '../lab/builds/index.ts';
import { ifindexOf, pinPath, snapshotOf } from '../lab/pins.ts';

const FLAGS = ['--xdp=native', '--iptables-sync-period=300ms', '--iptables-min-sync-period=0s'];
const lab = await Lab.start({ nodes: 1, source: 'manifests', flags: FLAGS });
const [node] = lab.nodes;
const [pod, server, outsider] = await Promise.all([
  lab.addPod('client', node),
  lab.addPod('server', node),
  lab.addOutsider('outsider'),
]);
const web = await lab.expose('web', { backends: [server] });
const { holdfast } = node;
const [podIndex, uplinkIndex] = [await ifindexOf(node, pod.device), await ifindexOf(node, 'eth0')];

const linkNames = () => readdirSync(pinPath(node, 'links'));
const linksOf = (index) =>
  linkNames()
    .filter((name) => /^(tcx|clsact|xdp)/.test(name) && name.endsWith(`-${index}`))
    .sort();
const detach = (name) =>
  node.run(['bpftool', 'link', 'detach', 'pinned', pinPath(node, 'links', name)]);
const filters = (device, side) => node.run(['tc', 'filter', 'show', 'dev', device, side]);

async function assertServed() {
  const inside = everyWay((...way) => web.clusterIP(...way));
  const outcomes = await Promise.all([
    ...[pod, node].flatMap((host) => inside.map((target) => host.probe(target))),
    ...everyWay((...way) => web.nodePort(node, ...way)).map((target) => outsider.probe(target)),
  ]);
  assert.deepEqual(
    new Set(outcomes.map(({ backend, verdict }) => backend ?? verdict)),
    new Set(['server']),
  );
}

/** Does the damage while the agent is frozen, so that one pass finds all of it. */
async function assertRepaired(kind, count, damage) {
  const repairs = () => metric(node, `holdfast_attachment_repairs_total{kind="${kind}"}`);
  const before = await repairs();
  holdfast.daemon.child.kill('SIGSTOP');
  await damage().finally(() => holdfast.daemon.child.kill('SIGCONT'));
  await eventually(async () => assert.equal(await repairs(), before + count));
  assert.match(holdfast.output(), new RegExp(`Repaired a change .* kind=${kind}`));
  await assertServed();
}

test('detached links are repaired, logged and counted', async () => {
  const cgroupLink = linkNames().find((name) => name.startsWith('cgroup-connect4'));
  await assertRepaired('link', 3, async () => {
    for (const name of [`tcx-ingress-${podIndex}`, `xdp-native-${uplinkIndex}`, cgroupLink]) {
      await detach(name);
    }
    assert.equal((await holdfast.cli('link', 'list')).stdout.match(/ detached$/gm).length, 3);
    assert.equal((await pod.probe(web.clusterIP())).backend, 'server', 'by the fallback');
  });
  assert.match(await node.ip('link show eth0'), /prog\/xdp/);
});

test('altered node maps are put back', async () => {
  await assertRepaired('node-map', 3, () =>
    withPins(node, ({ addresses, devices, settings }) => {
      addresses.delete([node.address.IPv4]);
      devices.set({ ifindex: 9999 }, devices.get({ ifindex: podIndex }));
      settings.set(0, { ...settings.get(0), udpSeconds: 1 });
    }),
  );
  assert.equal(await withPins(node, ({ devices }) => devices.get({ ifindex: 9999 })), undefined);
});

test('the stand-in routes and accept_local are put back', async () => {
  await assertRepaired('route', 1, () => node.ip('route delete fd48:6f6c:6466::1 table local'));
  await assertRepaired('route', 1, () => node.ip('route delete 169.254.72.70 table local'));
  await assertRepaired('route', 1, () => node.sysctl({ 'net.ipv4.conf.lo.accept_local': 0 }));
});

test('deleted pins come back as they were, with no loss', async () => {
  const before = await snapshotOf(node);
  await withoutLoss({ pod, node, outsider }, web, async () => {
    await eventually(() => rmSync(pinPath(node), { recursive: true }));
    await eventually(async () => assert.deepEqual(await snapshotOf(node), before));
  });
});

test('a link detached while the agent is down is seen, and then repaired', async () => {
  await holdfast.kill();
  await detach(`tcx-egress-${podIndex}`);
  const { status, stdout } = await holdfast.cli('link', 'list');
  assert.equal(status, 1);
  assert.match(
    stdout,
    new RegExp(`^${pod.device}\\(${podIndex}\\) +tcx +egress .* detached$`, 'm'),
  );
  await holdfast.start();
  await assertServed();
});

test('devices are hooked as they come, and let go when they leave the namespace', async () => {
  await node.ip(
    'link add br9 type bridge',
    'link add port9 master br9 type veth peer name away9',
    'link add mac9 link eth0 type macvlan',
    'tuntap add tun9 mode tun',
  );
  const [bridge, port, away, macvlan, tun] = await Promise.all(
    ['br9', 'port9', 'away9', 'mac9', 'tun9'].map((name) => ifindexOf(node, name)),
  );
  await waitFor('the last device to be hooked', () => linksOf(tun).length === 2);
  assert.deepEqual(
    [bridge, port, macvlan].map((index) => linksOf(index).length),
    [0, 2, 0],
  );
  const { links, programs } = await snapshotOf(node);
  assert.equal(links[`tcx-ingress-${tun}`].programId, programs.tc_ingress_raw.id);

  await node.ip(`link set away9 netns ${outsider.netns}`);
  await waitFor('its links to go', () => linksOf(away).length === 0);
  await node.ip(...['port9', 'br9', 'mac9', 'tun9'].map((name) => `link delete ${name}`));
  await waitFor('their links to go', () => [port, tun].flatMap(linksOf).length === 0);
  await waitFor('its entry to go', () =>
    withPins(node, ({ devices }) => devices.get({ ifindex: port }) === undefined),
  );
});

test('a burst of events that overruns netlink loses no address', async () => {
  const addresses = Array.from({ length: 1000 }, (_, i) => `10.77.${i >> 7}.${1 + (i & 127)}`);
  holdfast.daemon.child.kill('SIGSTOP');
  await node.ip(...addresses.map((address) => `address add ${address}/32 dev lo`));
  holdfast.daemon.child.kill('SIGCONT');
  await waitFor('every address to be known', () =>
    withPins(node, (tables) => addresses.every((address) => tables.addresses.get(address))),
  );
  // The nftables table is written after that map.
  const last = tcp(addresses.at(-1), web.nodePortNumber);
  await eventually(async () => assert.equal((await pod.probe(last)).backend, 'server'));
  await node.ip(...addresses.map((address) => `address delete ${address}/32 dev lo`));
});

test('a device that refuses XDP is left to tc, with one warning', async () => {
  await node.ip('link add vx9 type vxlan id 9 dstport 4789');
  const index = await ifindexOf(node, 'vx9');
  await holdfast.daemon.waitForOutput(/cannot attach xdp_ingress to vx9/);
  await assertRepaired('link', 1, () => detach(`tcx-ingress-${index}`));
  assert.equal(holdfast.output().match(/xdp_ingress to vx9/g).length, 1);
  assert.deepEqual(linksOf(index), [`tcx-egress-${index}`, `tcx-ingress-${index}`]);
  await holdfast.ready();
  await node.ip('link delete vx9');
});

// Under netfilter NAT, the table would serve meanwhile.
test('a first attach under BPF NAT opens no flow until it is complete, even across a kill', async () => {
  await holdfast.remove();
  await waitFor('XDP to detach', async () => !(await node.ip('link show eth0')).includes('xdp'));
  const program = holdfast.program;
  // By then the uplink, two pods and loopback are hooked, and so are most socket calls.
  holdfast.program = killedAt(program, 'linkCreate', 18);
  assert.equal((await holdfast.launch([...FLAGS, '--nat=bpf']).exited()).signal, 'SIGKILL');
  assert.equal(linksOf(podIndex).length, 2);
  assert.notEqual((await pod.probe(web.clusterIP(), { timeoutMs: 500 })).verdict, 'answered');

  // The pod has its hooks, so it must not be served in its sockets.
  holdfast.program = killedAt(program, 'startHeartbeat', 1);
  assert.equal((await holdfast.launch([...FLAGS, '--nat=bpf']).exited()).signal, 'SIGKILL');
  await sleep(1100);
  assert.equal((await pod.probe(web.clusterIP())).verdict, 'answered');
  assert.equal(await withPins(node, (tables) => countOf(tables, Outcome.SOCKET_TRANSLATED)), 0);

  holdfast.program = program;
  await holdfast.start();
  await assertServed();
});

test('with clsact: Services work, and an upgrade swaps the filters with no loss', async () => {
  await holdfast.remove();
  await waitFor('XDP to detach', async () => !(await node.ip('link show eth0')).includes('xdp'));
  holdfast.program = ['env', 'HOLDFAST_FORCE_CLSACT=1', ...holdfast.program];
  await holdfast.start(FLAGS);
  assert.deepEqual(linksOf(podIndex), [`clsact-egress-${podIndex}`, `clsact-ingress-${podIndex}`]);

  const before = await filters(pod.device, 'ingress');
  assert.match(before, /holdfast direct-action/);
  await withoutLoss({ pod, node, outsider }, web, async () => {
    await holdfast.kill();
    await holdfast.start([...FLAGS, '--max-flows=5000']);
  });
  const after = await filters(pod.device, 'ingress');
  assert.notEqual(after, before);
  assert.equal(after.match(/holdfast/g).length, 1);
});

test('with clsact: a deleted qdisc is repaired', async () => {
  await assertRepaired('link', 2, () =>
    node.run(['tc', 'qdisc', 'delete', 'dev', pod.device, 'clsact']),
  );
});

test('with clsact: an ingress qdisc in the way fails readiness, with the reason', async () => {
  const tc = (...args) => node.run(['tc', 'qdisc', ...args]);
  await holdfast.kill();
  await tc('delete', 'dev', pod.device, 'clsact');
  await tc('add', 'dev', pod.device, 'ingress');
  await holdfast.launch().waitFor('to give the reason', async () => {
    const { status, body } = await node.get('http://127.0.0.1:10256/readyz');
    return status === 503 && body.includes(`${pod.device}: it has an ingress qdisc`);
  });
  assert.equal(await filters(pod.device, 'ingress'), '');
  await tc('delete', 'dev', pod.device, 'ingress');
  await holdfast.ready();
  await assertServed();
});

test("with clsact: uninstall removes Holdfast's filters and routes, and no one else's", async () => {
  await holdfast.kill();
  const foreign = 'filter add dev eth0 ingress pref 7 protocol ip u32 match u32 0 0';
  await node.run(['tc', ...foreign.split(' ')]);
  const { status, stderr } = await holdfast.cli('uninstall', '--force', '--drain-timeout=0s');
  assert.equal(status, 0, stderr);

  assert.equal(existsSync(pinPath(node)), false);
  assert.doesNotMatch(await node.run(['tc', 'qdisc', 'show', 'dev', pod.device]), /clsact/);
  assert.match(await filters('eth0', 'ingress'), /pref 7 u32/);
  assert.doesNotMatch(await filters('eth0', 'ingress'), /holdfast/);
  assert.doesNotMatch(await node.ip('route show table all', 'link show'), /169\.254\.72\.70|xdp/);
  assert.equal(await node.run(['bpftool', 'cgroup', 'show', node.cgroup]), '');
});
