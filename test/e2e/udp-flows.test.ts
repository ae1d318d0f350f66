// A UDP flow stays with its backend while that serves, and then moves on without an error.
import assert from 'node:assert/strict';
import { test } from 'node:test';
import { both, eventually, FAMILIES, NAT, SERVER_PORT, waitFor } from '../lab/index.ts';
import { addRules, restartProxy } from '../lab/packets/conditions.ts';
import { UdpSocket } from '../lab/packets/sockets.ts';
import { assertResult, checkEach, exposeGuarded, startScene, waysTo } from '../lab/packets/ways.ts';

const scene = await startScene();
const { lab, node, clients, backends } = scene;
const { local, remote } = backends;

const UNREADY = { ready: false, serving: false };
const DRAINING = { ready: false, serving: true, terminating: true };

/** Opens a socket by each way. It is used for the rest of the test. */
function openFlows(service, ways = waysTo(scene, service, ['UDP']), options = {}) {
  return Promise.all(
    ways.map(async (way) => {
      const { from, target, unconnected } = way;
      return { ...way, ...(await from.connect(target, { unconnected, ...options })) };
    }),
  );
}

/** Opens flows that nothing answers. A connected socket hears why; the others wait briefly. */
async function openFailingFlows(service) {
  const open = (way) => openFlows(service, [way], way.unconnected ? { timeoutMs: 300 } : {});
  const flows = (await Promise.all(waysTo(scene, service, ['UDP']).map(open))).flat();
  await checkEach(flows, async ({ first }) => assert.notEqual(first.verdict, 'answered'));
  return flows;
}

/** Under netfilter NAT the node's own flows move once their entries are deleted, as under kube-proxy. */
function assertServedBy(flows, backend) {
  return checkEach(flows, async ({ from, request }) => {
    const check = async (options) => assertResult(await request(options), backend);
    await (NAT === 'netfilter' && from === node
      ? eventually(() => check({ timeoutMs: 1000 }))
      : check());
  });
}

/** Waits until conntrack translates no UDP flow to this backend. */
function entriesLeave(backend, port) {
  const dump = (address) =>
    node.run([
      'conntrack',
      '-L',
      '-p',
      'udp',
      '--dst-nat',
      '--reply-src',
      address,
      '--reply-port-src',
      `${port}`,
    ]);
  return waitFor(
    'the entries to go',
    async () => (await Promise.all(both(backend.address).map(dump))).join('') === '',
  );
}

test('flows move between backends in every place, and back again', async () => {
  const places = ['remote', 'local', 'remote-host', 'local-host', 'off-cluster', 'remote', 'local'];
  const service = await exposeGuarded(scene, 'moving', { backends: [local] });
  const flows = await openFlows(service);
  for (const place of places) {
    await service.update({ backends: [backends[place]] });
    await assertServedBy(flows, place);
  }
});

test('flows move on when the pod and its route are gone before its endpoint is', async () => {
  for (const [index, home] of lab.nodes.entries()) {
    const doomed = await lab.addPod(`doomed${index}`, home);
    const service = await exposeGuarded(scene, `gone${index}`, { backends: [doomed] });
    const flows = await openFlows(service);
    await assertServedBy(flows, doomed.name);
    await lab.remove(doomed);
    await service.update({ backends: [remote] });
    await assertServedBy(flows, 'remote');
  }
});

test('busy flows go on while their backends are replaced and deleted', async () => {
  // Under netfilter NAT each move may lose the answer that is on its way.
  const [mayLose, timeoutMs] = NAT === 'netfilter' ? [3, 2000] : [0, undefined];
  let old = await lab.addPod('rolled0', node);
  const service = await exposeGuarded(scene, 'rolled', { backends: [old] });
  const loads = await Promise.all(
    waysTo(scene, service, ['UDP']).map(async ({ name, from, target, unconnected }) => ({
      name,
      ...(await from.startLoad([target], { hold: true, unconnected, intervalMs: 5, timeoutMs })),
    })),
  );
  const advance = () => Promise.all(loads.map((load) => load.advance(3)));
  for (const [index, home] of [lab.nodes[1], node, node].entries()) {
    await advance();
    const next = await lab.addPod(`rolled${index + 1}`, home);
    await service.update({ backends: [next] });
    await entriesLeave(old, SERVER_PORT);
    await advance();
    await lab.remove(old);
    old = next;
  }
  await checkEach(loads, async (load) => {
    const report = await load.stop();
    assert.deepEqual(report.failures.slice(mayLose), []);
    assert.deepEqual(Object.keys(report.backends), ['rolled0', 'rolled1', 'rolled2', 'rolled3']);
  });
});

test('flows stay on a draining backend until it stops serving', async () => {
  const service = await exposeGuarded(scene, 'draining', { backends: [remote] });
  const flows = await openFlows(service);
  await service.update({ backends: [{ host: remote, conditions: DRAINING }, local] });
  await assertServedBy(flows, 'remote');
  await assertServedBy(await openFlows(service), 'local');
  await service.update({ backends: [{ host: remote, conditions: UNREADY }, local] });
  await assertServedBy(flows, 'local');
});

test('flows keep their backend and port as others come and go, and across a restart', async () => {
  const service = await exposeGuarded(scene, 'steady', { backends: [local, remote] });
  const flows = await openFlows(service);
  const assertUnmoved = () =>
    checkEach(flows, async ({ first, request }) => {
      assert.equal(first.verdict, 'answered');
      assert.deepEqual(await request(), first);
    });
  await service.update({ backends: Object.values(backends) });
  await assertUnmoved();
  await restartProxy(node);
  await assertUnmoved();
  await service.update({ backends: [remote, local] });
  await assertUnmoved();
});

test('flows follow a change of target port', async () => {
  await remote.serve({ name: 'other-port', port: 9090 });
  const service = await exposeGuarded(scene, 'retargeted', { backends: [remote] });
  const flows = await openFlows(service);
  await service.update({ targetPort: 9090 });
  await assertServedBy(flows, 'other-port');
});

test('flows under Local policies move to another backend on the node', async () => {
  const service = await exposeGuarded(scene, 'local-only', {
    backends: [local, remote],
    internalTrafficPolicy: 'Local',
    externalTrafficPolicy: 'Local',
  });
  // From inside the cluster, a load balancer's address leads to any node.
  const ways = waysTo(scene, service, ['UDP']).filter(({ name }) => !name.includes('balancer'));
  const flows = await openFlows(service, ways);
  await assertServedBy(flows, 'local');
  await service.update({ backends: [backends['local-host'], remote] });
  await assertServedBy(flows, 'local-host');
});

test('flows that began with no ready endpoint recover when there is one', async () => {
  const service = await exposeGuarded(scene, 'unready', {
    backends: [{ host: remote, conditions: UNREADY }],
  });
  const flows = await openFailingFlows(service);
  await service.update({ backends: [remote] });
  await assertServedBy(flows, 'remote');
});

test('flows that began before their Service existed reach it once it does', async () => {
  const service = await exposeGuarded(scene, 'early', { backends: [remote] });
  await service.delete();
  const flows = await openFailingFlows(service);
  await service.update({});
  await assertServedBy(flows, 'remote');
});

for (const [ending, end] of Object.entries({
  'its last backend goes': (service) => service.update({ backends: [] }),
  'its Service is deleted': (service) => service.delete(),
})) {
  test(`a one-way flow stops when ${ending}`, async (t) => {
    const port = 7001;
    const arrivals = await addRules(t, remote, 'input', `udp dport ${port} counter drop`);
    const name = ending.replaceAll(' ', '-').toLowerCase();
    const service = await exposeGuarded(scene, name, { backends: [remote], targetPort: port });
    const flows = await openFlows(service, undefined, { timeoutMs: 50 });
    await waitFor('every flow to arrive', async () => (await arrivals())[0] === flows.length);

    await end(service);
    await entriesLeave(remote, port);
    await checkEach(flows, async ({ request, unconnected }) => {
      const { verdict } = await request(unconnected ? { timeoutMs: 300 } : {});
      assert.match(verdict, unconnected ? /dropped/ : /refused|unreachable/);
    });
    assert.deepEqual(await arrivals(), [flows.length]);
  });
}

test('a new socket on the port of a closed one reaches its own Service', async () => {
  const services = await Promise.all(
    [local, remote].map((host) => lab.expose(`reused-${host.name}`, { backends: [host] })),
  );
  for (const from of [clients.pod, node]) {
    for (const family of FAMILIES) {
      for (const service of [...services, ...services]) {
        const outcome = await from.probe(service.clusterIP('UDP', family), { localPort: 7002 });
        assertResult(outcome, service.name.replace('reused-', ''), `${from.name} ${family}`);
      }
    }
  }
});

test('under BPF NAT, an answer that is on its way when the flow moves still arrives', async () => {
  if (NAT !== 'bpf') await restartProxy(node, ['--nat=bpf']);
  const port = 7000;
  const service = await exposeGuarded(scene, 'late', { backends: [remote], targetPort: port });
  await local.serve({ port });
  const held = [];
  for (const family of FAMILIES) {
    const slow = await UdpSocket.open(remote, family, { address: remote.address[family], port });
    for (const way of waysTo(scene, service, ['UDP']).filter((way) => way.family === family)) {
      const peer = way.unconnected ? undefined : way.target;
      const socket = await UdpSocket.open(way.from, family, { peer });
      await socket.send(way.target, Buffer.from('question'));
      held.push({ ...way, socket, slow, asker: (await slow.receive()).from });
    }
  }
  await service.update({ backends: [local] });
  await checkEach(held, async ({ socket, target, slow, asker }) => {
    assertResult(await socket.ask(target), 'local');
    await slow.send(asker, Buffer.from('late answer'));
    assert.equal(String(await socket.receiveFrom(target)), 'late answer');
  });
});

test('under BPF NAT, an answer that is the first packet after a flush of conntrack arrives', async () => {
  if (NAT !== 'bpf') await restartProxy(node, ['--nat=bpf']);
  const port = 7001;
  for (const backend of [local, remote]) {
    const options = { backends: [backend], targetPort: port };
    const service = await exposeGuarded(scene, `flushed-${backend.name}`, options);
    for (const family of FAMILIES) {
      const server = await UdpSocket.open(backend, family, {
        address: backend.address[family],
        port,
      });
      for (const way of waysTo(scene, service, ['UDP']).filter((way) => way.family === family)) {
        const socket = await UdpSocket.open(way.from, family);
        const ask = async () => {
          await socket.send(way.target, Buffer.from('question'));
          return (await server.receive()).from;
        };
        const asker = await ask();
        await node.run(['conntrack', '--flush']);
        await server.send(asker, Buffer.from('answer'));
        assert.equal(String(await socket.receiveFrom(way.target)), 'answer', way.name);
        assert.deepEqual(await ask(), asker, way.name);
      }
    }
  }
});
