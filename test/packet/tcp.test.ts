// What conntrack would do with the same segments.
import assert from 'node:assert/strict';
import { beforeEach, describe, test } from 'node:test';
import {
  FlowState,
  FrontendKind,
  PortFlags,
  SettingsFlags,
} from '../../src/datapath/maps/layout.gen.ts';
import { FAMILIES } from '../../src/net/address.ts';
import { eventually } from '../lab/index.ts';
import { expect, HOSTS, POD_VETH, Rig, UPLINK } from './rig.ts';
import {
  answerTo,
  build,
  type End,
  fragmentsOf,
  icmp,
  type Segment,
  sourcePortOf,
  TCP,
} from './wire.ts';

const { SYN, ACK, FIN, RST } = TCP;
const rig = await Rig.load(2048);
beforeEach(() => rig.reset());

const { node, outsider, pod, near, far, service } = HOSTS.IPv4;
const frontend: End = [service, 80];
const [NEAR, FAR]: End[] = [near, far].map((address) => [address, 8080]);
const destinationOf = ({ packet }: { packet: Buffer }) => packet.subarray(16, 20).join('.');

function connect(port: number) {
  const syn: Segment = { protocol: 'TCP', from: [pod, port], to: frontend, sequence: 100 };
  const client = (rest: Partial<Segment> = {}) =>
    rig.ingress(POD_VETH, { ...syn, flags: ACK, sequence: 101, acknowledged: 9001, ...rest });
  const backend = (rest: Partial<Segment> = {}) =>
    rig.egress(POD_VETH, answerTo({ ...syn, to: NEAR }, { flags: ACK, sequence: 9001, ...rest }));
  rig.ingress(POD_VETH, syn);
  backend({ flags: SYN | ACK, sequence: 9000 });
  client();
  return { client, backend, state: () => rig.flowOf(syn)?.state };
}

test('segments outside the window are translated, and change nothing', async () => {
  await rig.expose({ protocol: 'TCP', frontend, backends: [NEAR] });
  const { client, backend, state } = connect(40000);
  for (const shift of [500_000, 2 ** 30, 2 ** 31, -500_000]) {
    for (const flags of [ACK, SYN | ACK, FIN | ACK, SYN, RST]) {
      const [ours, theirs] = [101 + shift, 9001 + shift].map((number) => number >>> 0);
      assert.equal(destinationOf(client({ flags, sequence: ours, acknowledged: theirs })), near);
      backend({ flags: ACK });
      backend({ flags, sequence: theirs, acknowledged: ours });
      assert.equal(state(), FlowState.ESTABLISHED, `flags ${flags}, shifted by ${shift}`);
    }
  }
  client({ flags: RST });
  assert.equal(state(), FlowState.CLOSED);
});

test('a fragmented segment hides neither a forgery nor the end of its connection', async () => {
  await rig.expose({ protocol: 'TCP', frontend, backends: [NEAR] });
  const { client, backend, state } = connect(40000);
  const ends = { protocol: 'TCP', from: [pod, 40000], to: frontend } as const;
  const data = { flags: ACK, sequence: 101, acknowledged: 9001, payload: Buffer.alloc(3000) };
  for (const fragment of fragmentsOf({ ...ends, ...data }, 7, 1200))
    rig.ingress(POD_VETH, fragment);
  backend({ flags: FIN | ACK, sequence: 509_001, acknowledged: 3101 });
  backend({ flags: FIN | ACK, acknowledged: 503_101 });
  assert.equal(state(), FlowState.ESTABLISHED);
  backend({ flags: FIN | ACK, acknowledged: 3101 });
  client({ flags: FIN | ACK, sequence: 3101, acknowledged: 9002 });
  assert.equal(state(), FlowState.CLOSED);
});

describe('a SYN after a reset that cannot be checked', () => {
  const port = { protocol: 'TCP', frontend, kind: FrontendKind.LOAD_BALANCER } as const;

  async function resetInDoubt() {
    const id = await rig.expose({ ...port, backends: [NEAR] });
    const connection = connect(40000);
    // A connection that starts again in its flow has no known window scale.
    connection.client({ flags: SYN, sequence: 700_000 });
    connection.backend({ flags: SYN | ACK, acknowledged: 700_001 });
    connection.client({ flags: RST, sequence: 2 ** 30 });
    return { ...connection, id, syn: () => connection.client({ flags: SYN, sequence: 2 ** 31 }) };
  }

  test('does not end a connection that its backend still has', async () => {
    const { backend, syn, state } = await resetInDoubt();
    for (let sent = 0; sent < 3; sent++) assert.equal(destinationOf(syn()), near);
    backend({ acknowledged: 700_001 });
    syn();
    assert.equal(state(), FlowState.ESTABLISHED);
  });

  test('gets a new flow if its backend is silent', async () => {
    const { syn, state } = await resetInDoubt();
    await eventually(() => {
      syn();
      assert.equal(state(), FlowState.OPENING);
    });
  });

  test('does not go to a backend that takes no new connections', async () => {
    const { id, syn } = await resetInDoubt();
    await rig.expose({ ...port, id, backends: [FAR] });
    rig.tables.members.set({ id, address: near, port: 8080 }, { flags: 0 });
    assert.equal(destinationOf(syn()), far);
  });

  test('is judged by the source ranges', async () => {
    const { id, syn } = await resetInDoubt();
    const flags = PortFlags.SOURCE_RANGES;
    rig.tables.ports.set({ id }, { ...rig.tables.ports.get({ id }), flags });
    assert.equal(syn().verdict, 'drop');
  });
});

test('a flow whose peer has vanished expires early, and an idle one does not', async () => {
  await rig.expose({ protocol: 'TCP', frontend, backends: [NEAR] });
  const [idle, abandoned] = [connect(40000), connect(40001)];
  for (const { client } of [idle, abandoned]) client({ payload: Buffer.alloc(10) });
  idle.backend({ acknowledged: 111 });
  rig.configure({}, { unacknowledged: 0 });
  rig.startExpiry();
  await eventually(() => assert.equal(abandoned.state(), undefined));
  assert.equal(idle.state(), FlowState.ESTABLISHED);
});

test('one lost SYN does not move a ClientIP session', async () => {
  const id = await rig.expose({ protocol: 'TCP', frontend, backends: [NEAR, FAR] });
  rig.tables.ports.set({ id }, { ...rig.tables.ports.get({ id }), affinitySeconds: 600 });
  const syn: Segment = { protocol: 'TCP', from: [pod, 40000], to: frontend };
  const [first, second] = [0, 1].map(() => destinationOf(rig.ingress(POD_VETH, syn)));
  assert.equal(second, first);
  // Lasting silence does.
  await eventually(() => assert.notEqual(destinationOf(rig.ingress(POD_VETH, syn)), first));
});

test('an unreachable backend is kept from a client that can go to another', async () => {
  const id = await rig.expose({ protocol: 'TCP', frontend, backends: [NEAR, FAR] });
  const syn: Segment = { protocol: 'TCP', from: [pod, 40000], to: frontend };
  const sent = rig.ingress(POD_VETH, syn);
  assert.equal(
    rig.egress(POD_VETH, icmp(node, pod, 'host unreachable', sent.packet)).verdict,
    'drop',
  );
  const again = rig.ingress(POD_VETH, syn);
  assert.notEqual(destinationOf(again), destinationOf(sent));

  // A refusal is passed on, unless the Service skips dead backends.
  const refusal = answerTo({ ...syn, to: [destinationOf(again), 8080] }, { flags: RST | ACK });
  assert.equal(rig.egress(POD_VETH, refusal).verdict, 'next');
  const failures = [sent, again].map((result) => {
    const health = rig.tables.backend_health.get({
      id,
      address: destinationOf(result),
      port: 8080,
    });
    return [health.unanswered, health.refusals];
  });
  assert.deepEqual(failures, [
    [1n, 0n],
    [0n, 1n],
  ]);
});

test('a backend’s handshakes and resets are counted', async () => {
  const id = await rig.expose({ protocol: 'TCP', frontend, backends: [NEAR] });
  connect(40000).backend({ flags: RST });
  connect(40001).client({ flags: RST });
  const { handshakes, resets } = rig.tables.backend_health.get({ id, address: near, port: 8080 });
  assert.deepEqual([handshakes.reduce((a, b) => a + b), resets], [2n, 1n]);
});

describe('SNAT', () => {
  /** Returns the port on the wire. With `close`, both ends then send a FIN. */
  function masquerade(from: End, close = false) {
    const syn: Segment = { protocol: 'TCP', from, to: [node, 30080], sequence: 100 };
    const forward = (segment: Segment) => rig.egress(UPLINK, rig.ingress(UPLINK, segment).packet);
    const port = sourcePortOf(forward(syn).packet);
    if (!close) return port;
    const wire: Segment = { ...syn, from: [node, port], to: FAR };
    forward(answerTo(wire));
    forward({ ...syn, flags: FIN | ACK, sequence: 101, acknowledged: 9001 });
    forward(answerTo(wire, { flags: FIN | ACK, sequence: 9001, acknowledged: 102 }));
    return port;
  }
  beforeEach(() => rig.exposeNodePort('TCP', 'IPv4', 30080, [FAR]));

  test('keeps a port in its class', () => {
    for (const [port, least, most] of [
      [100, 1, 511],
      [700, 600, 1023],
      [2000, 1024, 65535],
    ]) {
      for (let i = 0; i < 50; i++) {
        const chosen = masquerade([outsider, port + i]);
        assert.ok(chosen >= least && chosen <= most, `${port + i} became ${chosen}`);
      }
    }
  });

  test('spares ports that the backend holds in TIME_WAIT, until no others are left', () => {
    // This class has 424 ports, and the client uses one of its own again and again.
    const ports = Array.from({ length: 1000 }, () => masquerade([outsider, 700], true));
    assert.equal(new Set(ports.slice(0, 200)).size, 200);
    assert.ok(ports.every((port) => port >= 600 && port <= 1023));
    assert.equal(rig.count('DROP_NO_FREE_PORT'), 0);
  });
});

for (const family of FAMILIES) {
  const hosts = HOSTS[family];
  const stray: Segment = {
    protocol: 'TCP',
    from: [hosts.pod, 40000],
    to: [hosts.service, 80],
    flags: ACK,
    sequence: 101,
    acknowledged: 9001,
    payload: Buffer.alloc(300),
  };
  const expose = () =>
    rig.expose({ protocol: 'TCP', frontend: stray.to, backends: [[hosts.far, 8080]] });

  test(`a connection that no flow knows is reset, but a reset is not, over ${family}`, async () => {
    await expose();
    for (const extras of [0, 2]) {
      const reset = { flags: RST, sequence: 9001, acknowledged: 0, window: 0, payload: undefined };
      const sent = { ...stray, extras };
      expect(rig.ingress(POD_VETH, sent), 'redirect', answerTo(sent, reset));
    }
    assert.equal(rig.ingress(POD_VETH, { ...stray, flags: RST | ACK }).verdict, 'drop');
    assert.equal(await rig.tupleCount(), 0);

    rig.configure({ flags: SettingsFlags.DRAINING });
    expect(rig.ingress(POD_VETH, stray), 'next', stray);
  });

  test(`an unknown port on a ClusterIP is refused, over ${family}`, async () => {
    await expose();
    rig.tables.cluster_ips.set(hosts.service, {});
    const syn: Segment = { protocol: 'TCP', from: stray.from, to: [hosts.service, 81] };
    const error = icmp(hosts.service, hosts.pod, 'port unreachable', build(syn));
    expect(rig.ingress(POD_VETH, syn), 'redirect', error);
    rig.tables.cluster_ips.delete([hosts.service]);
    expect(rig.ingress(POD_VETH, syn), 'next', syn);
  });
}
