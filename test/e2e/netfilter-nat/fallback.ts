// Packets that have no tag, which the table serves by itself.
import assert from 'node:assert/strict';
import { test } from 'node:test';
import { setTimeout as sleep } from 'node:timers/promises';
import { CLUSTER_CIDRS, hostIn } from '../../lab/addresses.ts';
import { answersTo, assertShares, freshSockets, weigh } from '../../lab/balancing.ts';
import { both, eventually, FAMILIES, TRANSPORTS } from '../../lab/index.ts';
import {
  addRules,
  agent,
  balancers,
  clusterIPs,
  lab,
  node,
  one,
  outsider,
  pod,
  reach,
  two,
  web,
} from './stage.ts';

test("weights hold for the node's sendto", async () => {
  const weighted = await lab.expose('weighted');
  const sockets = () => freshSockets(300, { unconnected: true });
  for (const weights of [
    { one: 1, two: 7 },
    { one: 40, two: 10 },
  ]) {
    await weigh(lab, weighted, [
      [one, weights.one],
      [two, weights.two],
    ]);
    assertShares(await answersTo(node, weighted.clusterIP('UDP'), sockets()), weights);
  }
});

test("the node's sendto reaches every backend of a large Service alike", async () => {
  // More than one list holds. Nothing answers, so conntrack tells where each datagram went.
  const backends = Array.from({ length: 260 }, (_, n) => ({
    address: hostIn(CLUSTER_CIDRS, 0x8000 + n),
  }));
  const large = await lab.expose('large', { backends, type: 'ClusterIP', families: ['IPv4'] });
  const target = large.clusterIP('UDP');
  const script = `
    const { createSocket } = require('node:dgram');
    const send = (port) => {
      const socket = createSocket('udp4').bind(port);
      socket.send('x', ${target.port}, '${target.address}', () => socket.close(() => port < 16000 && send(port + 1)));
    };
    send(10001);`;
  await node.run([process.execPath, '--eval', script]);
  const entries = await node.run(['conntrack', '--dump', '--orig-dst', target.address]);
  const counts = backends.map(({ address }) => entries.split(`] src=${address.IPv4} `).length - 1);
  // Each is due 23.
  assert.ok(Math.min(...counts) > 0 && Math.max(...counts) < 60, `${counts}`);
  await large.delete();
});

test("all of the node's sockets share a session, which outlasts new backends and restarts", async () => {
  const more = await Promise.all(['three', 'four'].map((name) => lab.addPod(name, lab.nodes[1])));
  const services = [];
  for (let i = 0; i < 6; i++) {
    services.push(
      await lab.expose(`session-${i}`, { backends: [one, two], sessionAffinity: 'ClientIP' }),
    );
  }
  const sessions = async () => {
    const all = [];
    for (const service of services) {
      for (const protocol of TRANSPORTS) {
        const reached = new Set();
        for (const localAddress of [undefined, node.address.IPv4]) {
          for (const unconnected of [false, true]) {
            const options = { localAddress, unconnected };
            reached.add((await node.probe(service.clusterIP(protocol), options)).backend);
          }
        }
        all.push([...reached].join(' and '));
      }
    }
    return all;
  };
  const first = await sessions();
  for (const session of first) assert.match(session, /^(one|two)$/);

  for (const service of services) await service.update({ backends: [...more, one, two] });
  assert.deepEqual(await sessions(), first);
  await agent.restart();
  await lab.synced();
  assert.deepEqual(await sessions(), first);

  for (const service of services) await service.update({ backends: more });
  for (const session of await sessions()) assert.match(session, /^(three|four)$/);
});

test("the node's sessions last while they are used, and end after their timeout", async () => {
  const sessions = await Promise.all(
    [{}, { unconnected: true }].map(async (options, nth) => {
      const service = await lab.expose(`brief-${nth}`, {
        backends: [one, two],
        sessionAffinity: 'ClientIP',
        sessionAffinityConfig: { clientIP: { timeoutSeconds: 1 } },
      });
      const protocols = options.unconnected ? ['UDP'] : TRANSPORTS;
      const targets = protocols.flatMap((each) =>
        FAMILIES.map((family) => service.clusterIP(each, family)),
      );
      return async () =>
        Promise.all(targets.map(async (target) => (await node.probe(target, options)).backend));
    }),
  );
  const ask = async () => (await Promise.all(sessions.map((each) => each()))).flat();
  const first = await ask();
  for (let count = 0; count < 15; count++) {
    await sleep(100);
    assert.deepEqual(await ask(), first);
  }

  const unmoved = new Set(first.keys());
  for (let round = 0; round < 30 && unmoved.size > 0; round++) {
    await sleep(1300);
    for (const [nth, backend] of (await ask()).entries())
      if (backend !== first[nth]) unmoved.delete(nth);
  }
  assert.deepEqual([...unmoved], []);
});

test('a packet that has lost its tag is served, within the source ranges', async (t) => {
  const guarded = await lab.expose('guarded', {
    backends: [one, two],
    loadBalancerSourceRanges: [`${outsider.address.IPv4}/32`, `${outsider.address.IPv6}/128`],
  });
  const empty = await lab.expose('empty');
  await addRules(
    t,
    'chain early { type filter hook prerouting priority mangle; meta priority set "1:10"; }',
  );
  assert.deepEqual(await reach(pod, clusterIPs(guarded)), ['one', 'two']);
  assert.deepEqual(await reach(outsider, balancers(guarded)), ['one', 'two']);
  for (const from of [pod, node]) {
    assert.deepEqual(await reach(from, balancers(guarded), { timeoutMs: 300 }), ['dropped']);
  }
  assert.equal((await pod.probe(empty.clusterIP())).verdict, 'refused');
});

test('a pod that starts while the agent is down is served by the table, as any other', async (t) => {
  const external = await lab.expose('external', {
    backends: [two],
    externalTrafficPolicy: 'Local',
  });
  const [itself, moving] = [
    await lab.expose('itself'),
    await lab.expose('late-moving', { backends: [one] }),
  ];
  const address = hostIn(node.podCidrs, node.nextPodNumber() + 1);
  await itself.update({ backends: [{ host: { address }, nodeName: node.name }] });
  await agent.stop();
  // BPF NAT takes a pod for a late one once the agent has been silent for a second.
  await sleep(1200);
  const late = await lab.addPod('late', node);
  assert.deepEqual(late.address, address);
  await late.nft(
    'table inet sidecar { chain out { type filter hook output priority 0; th dport 8080 drop; }; }',
  );
  // As the AWS CNI does: whatever its NAT rule sees is marked, and must not be a Service's.
  await addRules(
    t,
    `chain cni { type nat hook prerouting priority dstnat; ct mark set 0x80 meta mark set 0x80; }
    chain vpc { type filter hook forward priority 0; th dport 8080 ct mark 0x80 drop; th dport 8080 meta mark & 0x80 != 0 drop; }`,
  );

  assert.deepEqual(await reach(late, clusterIPs(web)), ['far', 'near']);
  assert.deepEqual(await reach(late, clusterIPs(itself)), ['late']);
  for (const target of [...clusterIPs(external), ...balancers(external)]) {
    const { backend, source } = await late.probe(target);
    assert.equal(backend, 'two');
    assert.ok(both(late.address).includes(source), `${target.address} saw ${source}`);
  }
  const flow = await late.connect(moving.clusterIP('UDP'));
  await agent.start();
  await moving.update({ backends: [two] });
  await eventually(async () =>
    assert.equal((await flow.request({ timeoutMs: 300 })).backend, 'two'),
  );
});
