// Young TCP connections and the answers to UDP queries. slow/fast-path-soundness disturbs the first.
import assert from 'node:assert/strict';
import { test } from 'node:test';
import { setTimeout as sleep } from 'node:timers/promises';
import { FAST_LEASE_MS } from '../../src/datapath/maps/layout.gen.ts';
import {
  awaitShortFlows,
  conntrackEntry,
  crossings,
  stackPackets,
  talkOn,
} from '../lab/fast-path/index.ts';
import { checkShortFlows, type Legs } from '../lab/fast-path/legs.ts';
import { eventually, FAMILIES, SERVER_PORT } from '../lab/index.ts';
import { addRules } from '../lab/packets/conditions.ts';
import { Tap } from '../lab/packets/tap.ts';
import { build } from '../packet/wire.ts';

const SILENCE = { timeoutMs: 300 };
let lastPort = 24_000;

/** `scene` is filled in before the first test. Its nodes drop invalid packets. */
export function testShortFlows(scene: () => Legs) {
  const ask = (options = {}) => scene().client.probe(scene().toFar.clusterIP('UDP'), options);
  const askOften = async (count) => {
    while (count-- > 0) assert.equal((await ask()).backend, 'far');
  };
  const warmUp = () =>
    eventually(async () => {
      for (const seen of await crossings(scene().nodes, askOften)) assert.ok(seen < 1.5);
    });

  /** A connection of which only the handshake has crossed either node's stack. */
  const youngConnection = (family = 'IPv4') =>
    eventually(async () => {
      const { nodes, client, toFar } = scene();
      const port = ++lastPort;
      const before = await Promise.all(nodes.map(stackPackets));
      const connection = await client.connect(toFar.clusterIP('TCP', family), { localPort: port });
      assert.deepEqual(
        await Promise.all(nodes.map(stackPackets)),
        before.map((count) => count + 3),
      );
      return { connection, port };
    });

  test('short connections and answers leave the stack on every leg', () =>
    checkShortFlows(scene()));

  test('a young connection outlives its lease, and conntrack keeps it as long as any', async () => {
    for (const family of FAMILIES) {
      const { connection, port } = await youngConnection(family);
      await sleep(1.2 * FAST_LEASE_MS);
      await talkOn(connection)(1);
      await eventually(async () => {
        for (const node of scene().nodes) {
          const { state, seconds } = await conntrackEntry(node, port);
          assert.deepEqual([state, seconds > 86_000], ['ESTABLISHED', true]);
        }
      });
      await talkOn(connection, { bytes: 1_000_000 })(1);
      await connection.close();
    }
  });

  test('a route’s MTU holds for a young connection', async (t) => {
    const { nodes, client, far, toFar } = scene();
    const route = `${nodes[1].podCidrs.IPv4} via ${nodes[1].address.IPv4}`;
    await nodes[0].ip(`route replace ${route} mtu 1300`);
    t.after(async () => {
      await nodes[0].ip(`route replace ${route}`);
      await client.ip('route flush cache');
    });
    // Segments that are still to be cut up are not counted.
    await client.run('ethtool -K eth0 tso off gso off'.split(' '));
    t.after(() => client.run('ethtool -K eth0 tso on gso on'.split(' ')));
    const large = await addRules(t, far, 'prerouting', 'ip length > 1300 counter');
    await Promise.all(nodes.map(awaitShortFlows));
    assert.equal((await client.probe(toFar.clusterIP(), { bytes: 4000 })).verdict, 'answered');
    assert.deepEqual(await large(), [0]);
  });

  test('an answer needs its own query, and leaves that query’s entry answered', async (t) => {
    const { nodes, client, far } = scene();
    await warmUp();
    await ask({ localPort: ++lastPort });
    for (const node of nodes) {
      const entry = await node.run(`conntrack -L -p udp --sport ${lastPort}`.split(' '));
      assert.match(entry, /^udp +17 (2\d|30) (?!.*UNREPLIED)/);
    }

    const denied = await addRules(
      t,
      nodes[1],
      'forward',
      `ip saddr ${far.address.IPv4} ct state new counter drop`,
    );
    await warmUp();
    const tap = await Tap.open(t, far);
    tap.send(
      build({
        protocol: 'UDP',
        from: [far.address.IPv4, SERVER_PORT],
        to: [client.address.IPv4, 40_000],
      }),
    );
    await eventually(async () => assert.deepEqual(await denied(), [1]));
  });

  for (const [what, begin] of [
    ['a rule', (t, node, port) => addRules(t, node, 'forward', `udp dport ${port} drop`)],
    [
      'a rule on conntrack’s mark',
      (t, node, port) =>
        addRules(
          t,
          node,
          'forward',
          `udp sport ${port} ct mark set 9\nct direction reply ct mark 9 drop`,
        ),
    ],
    [
      'a routing rule',
      async (t, node, port) => {
        await node.ip(`rule add ipproto udp dport ${port} blackhole`);
        t.after(() => node.ip(`rule delete ipproto udp dport ${port} blackhole`));
      },
    ],
  ]) {
    test(`${what} stops the answer to one port, while others are answered`, async (t) => {
      const [node, port] = [scene().nodes[0], ++lastPort];
      await warmUp();
      await begin(t, node, port);
      await awaitShortFlows(node);
      await askOften(100);
      assert.equal((await ask({ ...SILENCE, localPort: port })).verdict, 'dropped');
    });
  }
}
