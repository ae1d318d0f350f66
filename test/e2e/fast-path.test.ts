// The fast path must change nothing but speed. test/slow/fast-path.test.ts has more networks.
import assert from 'node:assert/strict';
import { after, before, describe, test } from 'node:test';
import { setTimeout as sleep } from 'node:timers/promises';
import { metric, withPins } from '../lab/agent.ts';
import { startTool } from '../lab/fast-path/cards.ts';
import { conntrackEntry, crossings, dialStream, serveStreams } from '../lab/fast-path/index.ts';
import { speedUp, stackPackets, STREAM_PORT, talkOn } from '../lab/fast-path/index.ts';
import { checkEveryLeg, checkQueries, setUpLegs } from '../lab/fast-path/legs.ts';
import { eventually, Lab, SERVER_PORT, tcp } from '../lab/index.ts';
import { addRules } from '../lab/packets/conditions.ts';
import { Tap } from '../lab/packets/tap.ts';
import { build, TCP } from '../packet/wire.ts';
import { testShortFlows } from './short-flows.ts';

/** The promise is a second. */
const TAKES_EFFECT_MS = 1000;
const SILENCE = { timeoutMs: 300 };

describe('on a routed network that drops invalid packets', () => {
  let lab, legs, nodes, client, far, toFar, streams;

  before(async () => {
    lab = await Lab.start({ source: 'manifests' });
    ({ nodes, client, far, toFar } = legs = await setUpLegs(lab));
    await serveStreams(far);
    streams = await lab.expose('streams', { backends: [far], targetPort: STREAM_PORT });
    for (const node of nodes) {
      await node.nft(`table inet strict {
        chain forward { type filter hook forward priority -1; ct state invalid drop; }
      }`);
    }
  });
  after(() => lab.stop());

  async function fastConnection(t, target, from = client, options = {}) {
    const connection = await from.connect(target, options);
    t.after(() => connection.close());
    await speedUp(nodes, talkOn(connection));
    return connection;
  }

  async function fastStream(t) {
    const stream = dialStream(t, client, streams.clusterIP());
    await speedUp(nodes, stream.talk);
    return stream;
  }

  const entries = ({ port }) => Promise.all(nodes.map((node) => conntrackEntry(node, port)));
  const states = async (stream) => (await entries(stream)).map(({ state }) => state);
  const heldBy = (node, cause) =>
    eventually(async () => {
      const { body } = await node.get('http://127.0.0.1:10249/metrics');
      assert.match(/^holdfast_fast_path_hold{.*cause="(.*)",flows/m.exec(body)?.[1] ?? '', cause);
    });
  const denyNew = (t) => addRules(t, nodes[1], 'forward', 'ct state new drop');

  test('every leg leaves the stack, with its data intact', () => checkEveryLeg(legs));

  testShortFlows(() => legs);

  test('so does traffic that is no Service’s', (t) =>
    fastConnection(t, tcp(client.address.IPv4, SERVER_PORT), far));

  test('a deny rule stops running flows as soon as the agent has the event', async (t) => {
    const running = [
      await fastConnection(t, toFar.clusterIP('TCP')),
      await fastConnection(t, toFar.clusterIP('UDP')),
    ];
    await addRules(t, nodes[1], 'forward', 'drop');
    // The agent handles events in order, so it has seen the rule by the time it answers.
    await metric(nodes[1], 'holdfast_fast_path_packets_total');
    const answers = await Promise.all(running.map((each) => each.request(SILENCE)));
    assert.deepEqual(
      answers.map(({ verdict }) => verdict),
      ['dropped', 'dropped'],
    );
  });

  test('a rule that counts one port’s packets sees them all, and every report names it', async (t) => {
    const held = await fastConnection(t, toFar.clusterIP('UDP'), client, { localPort: 4300 });
    const counted = await addRules(t, nodes[0], 'forward', 'udp sport 4300 counter');
    await heldBy(nodes[0], /^counter in nftables inet test\d+ rules, rule 1/);
    await talkOn(held)(200);
    assert.deepEqual(await counted(), [200]);
    await fastConnection(t, toFar.clusterIP('UDP'));
    for (const command of ['flow list', 'status', 'doctor']) {
      // An idle flow leaves the cache.
      await talkOn(held)(100);
      const { stdout } = await nodes[0].holdfast.cli(...command.split(' '));
      assert.match(stdout, /counter in nftables/, command);
    }
  });

  test('so does a rule for new flows, with a stream that gets no answer', async (t) => {
    const { address, port } = (
      await lab.expose('mute', { backends: [far], targetPort: 9 })
    ).clusterIP();
    await addRules(t, far, 'input', 'udp dport 9 drop');
    const counted = await addRules(t, nodes[0], 'forward', 'ct state new meta l4proto udp counter');
    await heldBy(nodes[0], /^counter/);
    const tap = await Tap.open(t, client);
    const datagram = build({
      protocol: 'UDP',
      from: [client.address.IPv4, 4001],
      to: [address, port],
    });
    tap.send(...Array(200).fill(datagram));
    await eventually(async () => assert.deepEqual(await counted(), [200]));
    await fastConnection(t, toFar.clusterIP('UDP'));
  });

  const accounting = async (t) => {
    await nodes[1].sysctl({ 'net.netfilter.nf_conntrack_acct': 1 });
    t.after(() => nodes[1].sysctl({ 'net.netfilter.nf_conntrack_acct': 0 }));
  };
  const legacyRule = async (t) => {
    await nodes[1].run('iptables-legacy -A FORWARD -m limit --limit 1/s -j ACCEPT'.split(' '));
    t.after(() => nodes[1].run(['iptables-legacy', '-F']));
  };
  for (const [what, begin, cause] of [
    [
      'a capture on a pod’s veth',
      (t) => startTool(t, nodes[1], 'capture', far.device),
      /packet socket/,
    ],
    ['a capture on `any`', (t) => startTool(t, nodes[1], 'capture', 'any'), /captures on any/],
    ['a BPF program on a netfilter hook', (t) => startTool(t, nodes[1], 'hook'), /forward hook/],
    ['conntrack’s accounting', accounting, /nf_conntrack_acct/],
    ['a limit in legacy iptables', legacyRule, /^limit in iptables-legacy filter FORWARD/],
  ]) {
    test(`${what} brings running flows back to that node’s stack`, async (t) => {
      const connection = await fastConnection(t, toFar.clusterIP('UDP'));
      await begin(t);
      await heldBy(nodes[1], cause);
      assert.ok((await crossings([nodes[1]], talkOn(connection)))[0] >= 2);
      await speedUp([nodes[0]], talkOn(connection));
    });
  }

  test('--short-cut-despite overrules each reason', async (t) => {
    await nodes[1].holdfast.stop();
    await nodes[1].holdfast.start(['--short-cut-despite=rules,accounting,capture']);
    await accounting(t);
    await addRules(t, nodes[1], 'forward', 'counter');
    await startTool(t, nodes[1], 'capture', 'any');
    await sleep(TAKES_EFFECT_MS);
    await fastConnection(t, toFar.clusterIP('UDP'));
  });

  test('a busy flow whose conntrack entry is deleted is judged again', async (t) => {
    const connection = await fastConnection(t, toFar.clusterIP('UDP'));
    await denyNew(t);
    await talkOn(connection)(10);
    await nodes[1].run([
      'conntrack',
      '-D',
      '-p',
      'udp',
      '--sport',
      `${connection.first.sourcePort}`,
    ]);
    const deleted = performance.now();
    for (
      let sent = deleted;
      (await connection.request(SILENCE)).backend;
      sent = performance.now()
    ) {
      assert.ok(sent < deleted + TAKES_EFFECT_MS);
    }
  });

  test('conntrack keeps a live flow’s timeout, and sees it close', async (t) => {
    const stream = await fastStream(t);
    await stream.run('download 20000000');
    await sleep(TAKES_EFFECT_MS);
    await stream.run('talk 3');
    for (const { state, seconds } of await entries(stream)) {
      assert.equal(state, 'ESTABLISHED');
      assert.ok(seconds > 86_000, `${seconds} s`);
    }
    await stream.run('close');
    await eventually(async () =>
      assert.deepEqual(await states(stream), ['TIME_WAIT', 'TIME_WAIT']),
    );
    await denyNew(t);
    const again = dialStream(t, client, streams.clusterIP(), stream.port);
    assert.notEqual(await again.attempt('connect', 1500), 'ok');
  });

  for (const [end, command, outcome] of [
    ['client', 'reset', 'ok'],
    ['backend', 'be-reset', 'ECONNRESET'],
  ]) {
    test(`a connection that the ${end} resets cannot be reopened past a deny rule`, async (t) => {
      const stream = await fastStream(t);
      assert.equal(await stream.attempt(command), outcome);
      assert.deepEqual(await states(stream), ['CLOSE', 'CLOSE']);
      const denied = await addRules(t, nodes[1], 'forward', 'ct state new counter drop');
      dialStream(t, client, streams.clusterIP(), stream.port);
      await eventually(async () => assert.ok((await denied())[0] > 0), { timeoutMs: 10_000 });
    });
  }

  test('segments from outside the window end nothing', async (t) => {
    const [sender, receiver] = [await Tap.open(t, client), await Tap.open(t, far)];
    const stream = await fastStream(t);
    const { segment } = await receiver.take(
      'a segment',
      ({ ends }) => ends.from[1] === stream.port,
    );
    const { address, port } = streams.clusterIP();
    const stray = {
      protocol: 'TCP',
      from: [client.address.IPv4, stream.port],
      to: [address, port],
      sequence: (segment.readUInt32BE(4) + 2 ** 30) >>> 0,
    } as const;
    const flags = [TCP.SYN, TCP.ACK, TCP.FIN | TCP.ACK, TCP.RST, TCP.SYN];
    sender.send(...flags.map((each) => build({ ...stray, flags: each })));
    await speedUp(nodes, stream.talk);
    assert.deepEqual(await states(stream), ['ESTABLISHED', 'ESTABLISHED']);
  });

  test('one-way UDP is served, with the stack’s TTL, and only from its own device', async (t) => {
    const sink = await lab.expose('sink', { backends: [far], targetPort: 9 });
    await addRules(t, far, 'input', 'udp dport 9 drop');
    const [own, foreign] = [await Tap.open(t, client), await Tap.open(t, legs.near)];
    const seen = await addRules(
      t,
      far,
      'prerouting',
      'udp dport 9 ip ttl 62 counter\nudp dport 9 ip ttl != 62 counter',
    );
    const { address, port } = sink.clusterIP();
    const datagram = {
      protocol: 'UDP',
      from: [client.address.IPv4, 4000],
      to: [address, port],
    } as const;
    let sent = 0;
    const pour = async (count) => {
      own.send(...Array(count).fill(build(datagram)));
      sent += count;
      await eventually(async () => assert.deepEqual(await seen(), [sent, 0]));
    };
    await speedUp(nodes, pour);

    // The reverse-path filter drops the first, and the second runs out of hops.
    const before = await stackPackets(nodes[0]);
    foreign.send(build(datagram));
    own.send(build({ ...datagram, hops: 1 }));
    await own.takeError(4000);
    await eventually(async () => assert.ok((await stackPackets(nodes[0])) >= before + 2));
    await pour(1);
  });

  test('a route’s MTU holds for a flow that was fast with small packets', async (t) => {
    const route = `${nodes[1].podCidrs.IPv4} via ${nodes[1].address.IPv4}`;
    await nodes[0].ip(`route replace ${route} mtu 1300`);
    t.after(() => nodes[0].ip(`route replace ${route}`));
    const service = await lab.expose('narrow', { backends: [far] });
    const connection = await fastConnection(t, service.clusterIP('UDP'));
    assert.equal((await connection.request({ bytes: 1400 })).verdict, 'too-big');
  });

  test('a changed route is followed', async (t) => {
    const connection = await fastConnection(t, toFar.clusterIP('UDP'));
    await nodes[0].ip(`route add blackhole ${far.address.IPv4}`);
    t.after(() => nodes[0].ip(`route delete blackhole ${far.address.IPv4}`));
    // The agent handles events in order, so it has seen the route by the time it answers.
    await metric(nodes[0], 'holdfast_fast_path_packets_total');
    assert.equal((await connection.request(SILENCE)).verdict, 'dropped');
  });

  test('a UDP flow leaves a removed backend at once', async (t) => {
    const service = await lab.expose('moving', { backends: [far] });
    const connection = await fastConnection(t, service.clusterIP('UDP'));
    const busy = talkOn(connection)(300).catch(() => {});
    await service.update({ backends: [legs.near] });
    await busy;
    assert.equal((await connection.request()).backend, 'near');
  });

  test('a qdisc and a filter that are added later see every packet', async (t) => {
    const connection = await fastConnection(t, toFar.clusterIP('UDP'));
    const tc = (line) => nodes[1].run(['tc', ...line.split(' ')]);
    await nodes[1].ip('link add ifb9 up type ifb');
    t.after(() => nodes[1].ip('link delete ifb9'));
    for (const device of [far.device, 'ifb9']) {
      await tc(`qdisc add dev ${device} root tbf rate 50mbit burst 128k latency 50ms`);
    }
    await tc(`qdisc add dev ${far.device} ingress`);
    t.after(() =>
      Promise.all(['root', 'ingress'].map((at) => tc(`qdisc del dev ${far.device} ${at}`))),
    );
    await tc(
      `filter add dev ${far.device} ingress u32 match u32 0 0 action mirred egress redirect dev ifb9`,
    );
    await metric(nodes[1], 'holdfast_fast_path_packets_total');

    await talkOn(connection)(300);
    for (const device of [far.device, 'ifb9']) {
      const [{ packets }] = JSON.parse(await tc(`-s -j qdisc show dev ${device} root`));
      assert.ok(packets >= 300, `${device} saw ${packets}`);
    }
  });

  test('the counters include its packets, and `flow list` and `explain` show it', async (t) => {
    const service = await lab.expose('counted', { backends: [far] });
    const connection = await client.connect(service.clusterIP('UDP'));
    let exchanges = 1;
    await speedUp(nodes, (count) => talkOn(connection)(((exchanges += count), count)));
    t.after(() => connection.close());
    const { holdfast } = nodes[0];
    const listed = await holdfast.cli('flow', 'list', '--service=default/counted', '--json');
    assert.match(listed.stdout, /"short-cut"/);
    const explained = await holdfast.cli('explain', `${service.clusterIPs.IPv4}:80`, '--proto=udp');
    assert.match(explained.stdout, /Fast path .*\n.*1 flow is on it/);
    await eventually(async () => {
      const { stdout } = await holdfast.cli('map', 'dump', 'traffic', '--json');
      assert.match(stdout, new RegExp(`"packets": ?"?${2 * exchanges}\\b`));
    });
    assert.ok((await metric(nodes[0], 'holdfast_fast_path_packets_total')) > exchanges);
  });

  test('conntrack stays right for a connection that the cache has lost', async (t) => {
    const stream = await fastStream(t);
    await stream.run('download 20000000');
    // As an eviction leaves it.
    for (const node of nodes) {
      await withPins(node, async ({ fast_buckets }) => {
        const buckets = await fast_buckets.dump();
        fast_buckets.write(
          buckets.map(({ key, value }) => ({
            key,
            value: { ...value, tags: [], overflowed: 0n, hasStaleEntries: 1 },
          })),
        );
      });
    }
    await stream.run('talk 2');
    for (const { seconds } of await entries(stream)) assert.ok(seconds > 86_000, `${seconds} s`);
    assert.equal(await stream.attempt('be-reset'), 'ECONNRESET');
    const denied = await addRules(t, nodes[1], 'forward', 'ct state new counter drop');
    dialStream(t, client, streams.clusterIP(), stream.port);
    await eventually(async () => assert.ok((await denied())[0] > 0), { timeoutMs: 10_000 });
  });

  test('an IPsec policy turns it off', async (t) => {
    const connection = await fastConnection(t, toFar.clusterIP('UDP'));
    await nodes[0].ip('xfrm policy add src 203.0.113.1 dst 203.0.113.2 dir fwd action block');
    t.after(() => nodes[0].ip('xfrm policy flush'));
    await metric(nodes[0], 'holdfast_fast_path_packets_total');
    assert.deepEqual(await crossings([nodes[0]], talkOn(connection)), [2]);
  });

  test('with the agent killed, a flow goes on, and conntrack stays right', async (t) => {
    const stream = await fastStream(t);
    await Promise.all(nodes.map((node) => node.holdfast.kill()));
    await sleep(TAKES_EFFECT_MS);
    for (const seen of await crossings(nodes, stream.talk)) assert.ok(seen >= 2);
    for (const { seconds } of await entries(stream)) assert.ok(seconds > 86_000);
    assert.equal(await stream.attempt('be-reset'), 'ECONNRESET');
    assert.deepEqual(await states(stream), ['CLOSE', 'CLOSE']);
  });
});

describe('over VXLAN', () => {
  let lab, legs;
  before(async () => {
    lab = await Lab.start({ source: 'manifests', network: 'vxlan' });
    legs = await setUpLegs(lab);
  });
  after(() => lab.stop());

  test('every leg leaves the stack, and so do the outer packets', () => checkEveryLeg(legs));

  test('a query crosses the stack, but its outer packets do not', () => checkQueries(legs));
});
