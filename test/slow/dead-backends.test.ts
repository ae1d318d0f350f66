import assert from 'node:assert/strict';
import { before, describe, test } from 'node:test';
import { setTimeout as sleep } from 'node:timers/promises';
import type { EventsV1Event } from '@kubernetes/client-node';
import { ANSWER_TIMEOUT_MS, Outcome, Scope } from '../../src/datapath/maps/layout.gen.ts';
import { skippedFor } from '../../src/datapath/observe/backends.ts';
import { countOf } from '../../src/datapath/observe/counters.ts';
import { ALGORITHMS } from '../../src/config/agent-config.ts';
import { FAMILIES } from '../lab/addresses.ts';
import { metric, withPins } from '../lab/agent.ts';
import { answersTo, freshSockets, idOf, statesOf } from '../lab/balancing.ts';
import { unboundSockets, using, weigh, whileFiltering } from '../lab/balancing.ts';
import type { Host } from '../lab/host.ts';
import { eventually, Lab, waitFor } from '../lab/index.ts';
import type { ExposeOptions, LabService } from '../lab/service.ts';
import { type Target, type Transport, TRANSPORTS } from '../lab/traffic/types.ts';

const lab = await Lab.start({ firstNodeOnly: true, flags: ['--per-service-metrics'] });
const [node1, node2] = lab.nodes;
const [a, b, c, d] = [
  await lab.addPod('a', node1),
  await lab.addPod('b', node2),
  await lab.addPod('c', node2),
  await lab.addPod('d', node1),
];
const [alice, bob] = [
  await lab.addPod('alice', node1, { serve: false }),
  await lab.addPod('bob', node1, { serve: false }),
];
const outsider = await lab.addOutsider('outsider');

const DROP = 'th dport 8080 counter drop';
const REFUSE = 'tcp dport 8080 counter reject with tcp reset; udp dport 8080 counter reject';
const TRIAL_INTERVAL_MS = 5000;
const SKIPPING = { annotations: { 'holdfast.io/skip-dead-backends': 'true' } };

const events = (outcome: number) => withPins(node1, (tables) => countOf(tables, outcome));

/** Sends new flows from each client, and does not wait long for answers. */
async function knock(clients: Host[], target: Target, count = 12) {
  const send = (client: Host) => {
    const sockets = client === node1 ? unboundSockets : freshSockets;
    return answersTo(client, target, sockets(count, { timeoutMs: 150 }));
  };
  await Promise.all(clients.map(send));
}

/** Only the silence met by a client that the Service has answered counts. */
async function introduce(clients: Host[], target: Target) {
  for (const client of clients) assert.equal((await client.probe(target)).verdict, 'answered');
}

/** For each pod of a set, whom it is skipped for. */
async function skips(
  web: LabService,
  protocol: Transport,
  set: Host[],
  scope: 0 | 1 = Scope.CLUSTER,
) {
  const states = await statesOf(node1, idOf(web, protocol), set);
  return states.map((state) => skippedFor(state, scope, set.length));
}

function knockUntil(clients: Host[], target: Target, check: () => Promise<void>) {
  return eventually(() => knock(clients, target).then(check));
}

/** Long enough that any backend that was going to be skipped for everyone has been. */
async function knockForAWhile(clients: Host[], target: Target) {
  await knock(clients, target);
  const end = performance.now() + 2.5 * ANSWER_TIMEOUT_MS;
  while (performance.now() < end) {
    await Promise.all([knock(clients, target), sleep(100)]);
  }
  await knock(clients, target);
}

async function packetsFiltered(pod: Host) {
  const rules = await pod.run(['nft', 'list', 'table', 'inet', 'fault']);
  return [...rules.matchAll(/packets (\d+)/g)].reduce((sum, [, count]) => sum + Number(count), 0);
}

async function assertOnlyTrialsReach(pod: Host, clients: Host[], target: Target) {
  const [earlier, start] = [await packetsFiltered(pod), performance.now()];
  await knock(clients, target, 32);
  const reached = (await packetsFiltered(pod)) - earlier;
  const trials = 1 + (performance.now() - start) / TRIAL_INTERVAL_MS;
  assert.ok(reached <= trials, `${reached} flows reached ${pod.name}`);
}

test('a bad annotation gives a Warning Event and the default', async () => {
  const web = await lab.expose('bad', { annotations: { 'holdfast.io/algorithm': 'fastest' } });
  await weigh(lab, web, [
    [a, 'heavy'],
    [b, 1],
  ]);
  assert.deepEqual(await alice.survey(web.clusterIP()), ['a', 'b']);
  await eventually(async () => {
    const all = await lab.controlPlane.api.holdfastEvents<EventsV1Event>();
    const own = all.filter(
      ({ regarding, type }) => regarding?.name === 'bad' && type === 'Warning',
    );
    const notes = own.map(({ reason, note }) => `${reason}: ${note}`).join('\n');
    assert.match(notes, /^BadAnnotation: holdfast.io\/algorithm must be .*"fastest"/m);
    assert.match(notes, /^BadAnnotation: in EndpointSlice default\/bad-a-ipv4.*"heavy"/m);
  });
});

test('a late answer does not disturb a moved connection, and affinity follows it', async () => {
  const web = await lab.expose('late', { backends: [a], sessionAffinity: 'ClientIP' });
  const ways = [
    [alice, web.clusterIP()],
    [outsider, web.nodePort(node1)],
  ] as const;
  for (const [client, target] of ways) await introduce([client], target);
  await web.update({ backends: [a, b] });

  const halfOpen = () => a.run(['ss', '--no-header', '--numeric', '--tcp', 'state', 'syn-recv']);
  const connect = async () => {
    const held = await Promise.all(ways.map(([client, target]) => client.connect(target)));
    // Each SYN that is repeated to the same backend may come from another SNAT port.
    assert.ok(((await halfOpen()).match(/:8080/g)?.length ?? 0) >= ways.length);
    return held;
  };
  const answersOfA = `ip saddr ${a.address.IPv4} tcp sport 8080 drop`;
  const held = await whileFiltering([node1], answersOfA, connect, 'prerouting');
  // Now the first backend's repeated SYN-ACKs get out, and whoever gets one resets it.
  await waitFor('the late answers to be refused', async () => (await halfOpen()) === '');

  for (const [n, [client, target]] of ways.entries()) {
    assert.deepEqual([held[n].first.backend, (await held[n].request()).backend], ['b', 'b']);
    assert.deepEqual(await client.survey(target, 16), ['b']);
  }
});

test('moves and skips show in the commands and the metrics', async () => {
  const web = await lab.expose('shown', { ...SKIPPING, backends: [a, b, c] });
  const { holdfast } = node1;
  const trace = node1.spawn([...holdfast.program, 'trace', `--bpf-root=${holdfast.bpfRoot}`]);
  await waitFor('the trace to start', () => withPins(node1, (t) => t.trace_until.get(0)?.at));
  const target = web.clusterIP();
  await introduce([alice, bob], target);

  await whileFiltering([b], DROP, async () => {
    assert.deepEqual(await alice.survey(target), ['a', 'c']);
    await knockUntil([alice, bob], target, async () => {
      assert.deepEqual(await skips(web, 'TCP', [a, b, c]), [undefined, 'everyone', undefined]);
    });
    const [shown, explained, dumped] = await Promise.all([
      holdfast.cli('service', 'show', 'shown'),
      holdfast.cli('explain', `${target.address}:80`, `--from=${alice.address.IPv4}`),
      holdfast.cli('map', 'dump', 'backend_states'),
    ]);
    for (const { stdout } of [shown, explained]) {
      assert.match(stdout, /^Balancing +random, skipping dead backends$/m);
      assert.match(stdout, /MOVED AWAY$/m);
      assert.match(
        stdout,
        RegExp(`^${b.address.IPv4}:8080 .* skipped for everyone.* [1-9]\\d*$`, 'm'),
      );
    }
    assert.match(dumped.stdout, RegExp(`${b.address.IPv4} .* 1,0 +default/shown:tcp`));
    const labels = '{service="default/shown",port="tcp"}';
    assert.equal(await metric(node1, `holdfast_skipped_backends${labels}`), 1);
    assert.ok((await metric(node1, `holdfast_service_moves_total${labels}`)) > 0);
  });

  await knockUntil([alice], target, async () => assert.match(trace.output(), /backend-restored/));
  await trace.stop();
  for (const event of ['flow-moved', 'backend-skipped', 'backend-restored']) {
    assert.match(trace.output(), RegExp(`${event} +default/shown`));
    assert.ok((await metric(node1, `holdfast_datapath_events_total{event="${event}"}`)) > 0);
  }
  await assert.rejects(metric(node1, 'holdfast_skipped_backends{'), /there is no metric/);
});

describe('with the agent and the API server down', () => {
  const PLAIN = { type: 'ClusterIP', families: ['IPv4'] } as const;
  const services = new Map<string, LabService>();
  const named = (name: string) => services.get(name)!;

  before(async () => {
    const specs: Record<string, ExposeOptions> = {
      ...Object.fromEntries(ALGORITHMS.map((name) => [name, { ...using(name), backends: [a, b] }])),
      silent: { ...SKIPPING, backends: [a, b, c] },
      refusing: { ...SKIPPING, ...PLAIN, backends: [a, b, c] },
      half: { ...SKIPPING, backends: [a, b, c, d], externalTrafficPolicy: 'Local' },
      last: { ...SKIPPING, ...PLAIN, backends: [b] },
      denied: { ...SKIPPING, ...PLAIN, backends: [a, b] },
      strangers: { ...SKIPPING, ...PLAIN, backends: [a, b] },
      busy: { ...SKIPPING, ...PLAIN, backends: [a, b] },
      unasked: { ...PLAIN, backends: [a, b] },
    };
    for (const [name, spec] of Object.entries(specs))
      services.set(name, await lab.expose(name, spec));
    await node1.holdfast.kill();
    await lab.controlPlane.stopServer();
  });

  test('a repeated SYN goes to another backend, under every algorithm', async () => {
    const surveys = () =>
      ALGORITHMS.flatMap((name) =>
        FAMILIES.flatMap((family) => [
          alice.survey(named(name).clusterIP('TCP', family), 8),
          outsider.survey(named(name).nodePort(node1, 'TCP', family), 8),
        ]),
      );
    // Each is dead in turn, so that whichever a hash picks first is dead once.
    for (const [dead, alive] of [
      [a, b],
      [b, a],
    ]) {
      const moves = await events(Outcome.FLOW_MOVED);
      const answers = await whileFiltering([dead], DROP, () => Promise.all(surveys()));
      assert.deepEqual(new Set(answers.flat()), new Set([alive.name]));
      assert.ok((await events(Outcome.FLOW_MOVED)) > moves);
    }
  });

  for (const [name, rule] of Object.entries({ silent: DROP, refusing: REFUSE })) {
    test(`a ${name} backend is skipped for all clients and the node, until it is back`, async () => {
      const web = named(name);
      await whileFiltering([b], rule, async () => {
        for (const protocol of TRANSPORTS) {
          const target = web.clusterIP(protocol);
          await knockUntil([alice, bob], target, async () => {
            assert.equal((await skips(web, protocol, [a, b, c]))[1], 'everyone');
          });
          await assertOnlyTrialsReach(b, [alice, bob, d, node1], target);
        }
      });
      const returns = (protocol: Transport) =>
        knockUntil([node1], web.clusterIP(protocol), async () => {
          assert.equal((await skips(web, protocol, [a, b, c]))[1], undefined);
        });
      await Promise.all(TRANSPORTS.map(returns));
      assert.deepEqual(await alice.survey(web.clusterIP()), ['a', 'b', 'c']);
    });
  }

  test('a UDP socket leaves a backend that is skipped', async () => {
    const web = named('silent');
    const target = web.clusterIP('UDP');
    const held = await Promise.all(freshSockets(48).map((socket) => alice.connect(target, socket)));
    const socket = held.find(({ first }) => first.backend === 'c')!;
    await whileFiltering([c], DROP, () =>
      knockUntil([alice, bob], target, async () => {
        assert.match(String((await socket.request({ timeoutMs: 200 })).backend), /^[ab]$/);
      }),
    );
  });

  test('never more than half of a set is skipped, nor its last member', async () => {
    const [half, last] = [named('half'), named('last')];
    const count = async (set: Host[], scope: 0 | 1) =>
      (await skips(half, 'TCP', set, scope)).filter(Boolean).length;
    await Promise.all([half, last].map((web) => introduce([alice, bob], web.clusterIP())));
    await introduce([outsider], half.nodePort(node1));

    await whileFiltering([b, c], REFUSE, () =>
      knockUntil([alice, bob], half.clusterIP(), async () => {
        assert.equal(await count([a, b, c, d], Scope.CLUSTER), 2);
      }),
    );
    await whileFiltering([a, b, c, d], REFUSE, async () => {
      await Promise.all([half, last].map((web) => knockForAWhile([alice, bob], web.clusterIP())));
      await knockUntil([outsider], half.nodePort(node1), async () => {
        assert.ok((await count([a, d], Scope.LOCAL)) > 0);
      });
      await knockForAWhile([outsider], half.nodePort(node1));
    });
    assert.equal(await count([a, b, c, d], Scope.CLUSTER), 2);
    assert.equal(await count([a, d], Scope.LOCAL), 1);
    assert.deepEqual(await skips(last, 'TCP', [b]), [undefined]);
    assert.equal((await alice.probe(last.clusterIP())).backend, 'b');
  });

  test('a client that a backend denies gets it skipped only for itself', async () => {
    const web = named('denied');
    await introduce([alice, bob], web.clusterIP());
    await whileFiltering([b], `ip saddr ${alice.address.IPv4} ${DROP}`, async () => {
      await knockForAWhile([alice], web.clusterIP());
      await knockUntil([alice], web.clusterIP(), async () => {
        assert.deepEqual(await skips(web, 'TCP', [a, b]), [undefined, alice.address.IPv4]);
      });
      await assertOnlyTrialsReach(b, [alice], web.clusterIP());
      assert.deepEqual(await bob.survey(web.clusterIP()), ['a', 'b']);
    });
  });

  test('nothing is skipped for clients that were never answered, or unless asked', async () => {
    const [strangers, unasked] = [named('strangers'), named('unasked')];
    await introduce([alice, bob], unasked.clusterIP());
    const skipped = await events(Outcome.BACKEND_SKIPPED);
    await whileFiltering([a, b], REFUSE, async () => {
      await Promise.all(
        [strangers, unasked].map((web) => knockForAWhile([alice, bob], web.clusterIP())),
      );
      assert.ok((await packetsFiltered(b)) > 10);
    });
    assert.equal(await events(Outcome.BACKEND_SKIPPED), skipped);
  });

  test('an answer on any connection clears a backend that denies two clients', async () => {
    const web = named('busy');
    await introduce([alice, bob], web.clusterIP());
    const held = await Promise.all(freshSockets(32).map((own) => d.connect(web.clusterIP(), own)));
    const connection = held.find(({ first }) => first.backend === 'b')!;
    const denied = `ip saddr { ${alice.address.IPv4}, ${bob.address.IPv4} } ${DROP}`;
    await whileFiltering([b], denied, async () => {
      await knockUntil([alice, bob], web.clusterIP(), async () => {
        assert.equal((await skips(web, 'TCP', [a, b]))[1], 'everyone');
      });
      assert.equal((await connection.request()).backend, 'b');
      assert.deepEqual(await skips(web, 'TCP', [a, b]), [undefined, undefined]);
    });
  });
});
