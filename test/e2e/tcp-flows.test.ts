// An established TCP connection never moves, and a new one never inherits an old one's backend.
import assert from 'node:assert/strict';
import { test } from 'node:test';
import { setTimeout as sleep } from 'node:timers/promises';
import { waitFor } from '../lab/index.ts';
import { addRules, kernelCount } from '../lab/packets/conditions.ts';
import { reversed } from '../lab/packets/read.ts';
import { Tap } from '../lab/packets/tap.ts';
import { assertResult, checkEach, exposeEach, exposeGuarded } from '../lab/packets/ways.ts';
import { freshPort, freshEnds, startScene, waysTo } from '../lab/packets/ways.ts';
import { build, TCP } from '../packet/wire.ts';

const scene = await startScene();
const { lab, node, clients, backends } = scene;
const { local, remote } = backends;
const services = await exposeEach(scene);

/** A flow that is taken for closed is kept for ten seconds. */
const FORGOTTEN_MS = 11_000;

/** A node's socket that names its port takes the packet path; one that does not is translated in the call. */
function connectAll(services, { namePorts = false } = {}) {
  const ways = services.flatMap((service) => waysTo(scene, service, ['TCP']));
  return Promise.all(
    ways.map(async (way) => {
      const ends = freshEnds(way);
      const connection = await way.from.connect(
        way.target,
        namePorts ? { localPort: ends.from[1] } : {},
      );
      assert.equal(connection.first.verdict, 'answered', way.name);
      return { ...way, ...connection, ends };
    }),
  );
}

function assertUndisturbed(connections) {
  return checkEach(connections, async ({ first, request }) =>
    assert.deepEqual(await request(), first),
  );
}

/** From each end of each connection, sends a segment that is far outside the other's window. */
async function sendOutOfWindow(t, connections, flags, payload) {
  const taps = await Tap.openAll(t, [clients.pod, node, clients.outside, local, remote]);
  await checkEach(connections, async ({ from, ends, first, request }) => {
    const server = taps.get(backends[first.backend]);
    await request();
    const seen = await server.take(
      'a request',
      (packet) => packet.ends.from[0] === first.source && packet.ends.from[1] === first.sourcePort,
    );
    const [next, awaited] = [seen.segment.readUInt32BE(4), seen.segment.readUInt32BE(8)];
    const stray = (ends, sequence, acknowledged) =>
      build({
        protocol: 'TCP',
        ...ends,
        flags,
        sequence: sequence + 2 ** 30,
        acknowledged,
        payload,
      });
    server.send(stray(reversed(seen.ends), awaited, next));
    taps.get(from).send(stray(ends, next, awaited));
  });
}

// These connections lie idle while the other tests run.
let idle;
test('connections carry on after resets that are out of the window', async (t) => {
  const connections = await connectAll(services.slice(0, 2), { namePorts: true });
  await sendOutOfWindow(t, connections, TCP.RST);
  await assertUndisturbed(connections);
  idle = { connections, longEnough: sleep(FORGOTTEN_MS) };
});

test('connections carry on after data that is out of the window', async (t) => {
  const connections = await connectAll(services.slice(0, 2), { namePorts: true });
  await sendOutOfWindow(t, connections, TCP.ACK, Buffer.from('stray'));
  for (let round = 0; round < 3; round++) await assertUndisturbed(connections);
});

test('connections stay through every change to their Service, while new ones follow it', async () => {
  const service = await exposeGuarded(scene, 'changing', { backends: [remote] });
  const connections = await connectAll([service]);
  for (const change of [
    { backends: [local] },
    { internalTrafficPolicy: 'Local', externalTrafficPolicy: 'Local', backends: [local, remote] },
  ]) {
    await service.update(change);
    await assertUndisturbed(connections);
    assertResult(await clients.pod.probe(service.clusterIP()), 'local');
  }
  for (const change of [
    { backends: [remote] },
    { loadBalancerSourceRanges: ['192.0.2.0/24', '2001:db8:ffff::/48'] },
    { backends: [] },
  ]) {
    await service.update(change);
    await assertUndisturbed(connections);
  }
  await service.delete();
  await assertUndisturbed(connections);
});

test('a port that is used again at once picks afresh, with no SYN lost', async () => {
  const service = await exposeGuarded(scene, 'cycled', { backends: [local] });
  const ways = waysTo(scene, service, ['TCP']).map((way) => ({ ...way, localPort: freshPort() }));
  const hosts = [clients.pod, node, clients.outside];
  const repeatedSyns = () => Promise.all(hosts.map((host) => kernelCount(host, /SynRetrans/)));
  // A SYN that overtook the backend's FIN would be refused with no proxy as well.
  const closing = ['ss', '--tcp', '--no-header', 'state', 'fin-wait-1', 'state', 'fin-wait-2'];
  const isClosed = async (host) => (await host.run(closing)) === '';

  for (const backend of [remote, local, backends['local-host'], remote]) {
    await service.update({ backends: [backend] });
    const before = await repeatedSyns();
    for (let round = 0; round < 2; round++) {
      await checkEach(ways, async ({ from, target, localPort }) =>
        assertResult(await from.probe(target, { localPort }), backend.name),
      );
      await Promise.all(hosts.map((host) => waitFor('the FINs', () => isClosed(host))));
    }
    assert.deepEqual(await repeatedSyns(), before);
  }
});

test('a firewall that drops what conntrack calls invalid stops no connection', async (t) => {
  for (const host of lab.nodes) {
    for (const hook of ['input', 'forward']) {
      await addRules(t, host, hook, 'meta l4proto tcp ct state invalid drop');
    }
  }
  const ways = services.flatMap((service) => waysTo(scene, service, ['TCP']));
  await checkEach(ways, async ({ from, target, service }) =>
    assertResult(await from.probe(target, { bytes: 100_000 }), service.name),
  );
});

test('connections that ignored a reset are still known after lying idle', async () => {
  await idle.longEnough;
  await assertUndisturbed(idle.connections);
});
