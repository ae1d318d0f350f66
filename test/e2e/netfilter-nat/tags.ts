// What the tags carry from BPF to the table, and what the node's firewall sees.
import assert from 'node:assert/strict';
import { test } from 'node:test';
import { both, eventually, FAMILIES, TRANSPORTS, udp } from '../../lab/index.ts';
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

const json = async (...command) => JSON.parse((await agent.cli(...command, '--json')).stdout);

test('the firewall sees the frontend and the DNAT state of every kind of client', async (t) => {
  const onlyTranslated = 'meta l4proto { tcp, udp } th dport 8080 ct status ! dnat drop';
  await addRules(
    t,
    `
    chain forward { type filter hook forward priority 0; ${onlyTranslated}; }
    chain output { type filter hook output priority 0; ${onlyTranslated}; }`,
  );
  assert.deepEqual(await reach(pod, clusterIPs(web)), ['far', 'near']);
  assert.deepEqual(await reach(outsider, balancers(web)), ['far', 'near']);
  for (const options of [{}, { unconnected: true }]) {
    assert.deepEqual(await reach(node, clusterIPs(web), options), ['far', 'near']);
  }
  const bound = { localAddress: node.address.IPv4 };
  assert.deepEqual(await reach(node, [web.clusterIP('TCP'), web.clusterIP('UDP')], bound), [
    'far',
    'near',
  ]);

  await node.nft(`
    add rule inet guest forward ct original ip daddr ${web.clusterIPs.IPv4} drop
    add rule inet guest output ct original ip daddr ${web.clusterIPs.IPv4} drop`);
  const denied = [
    [pod, 'TCP', {}],
    [node, 'TCP', {}],
    [node, 'UDP', { unconnected: true }],
  ];
  for (const [from, protocol, options] of denied) {
    const { verdict } = await from.probe(web.clusterIP(protocol), { ...options, timeoutMs: 300 });
    assert.equal(verdict, 'dropped');
  }
});

test('BPF still selects: schedulers and affinity hold for pods and for the node', async () => {
  const annotations = { 'holdfast.io/algorithm': 'round-robin' };
  const turns = await lab.expose('turns', { backends: [one, two], annotations });
  const sticky = await lab.expose('sticky', {
    backends: [one, two],
    sessionAffinity: 'ClientIP',
    loadBalancerSourceRanges: ['0.0.0.0/1', '128.0.0.0/1'],
  });
  for (const from of [pod, node]) {
    for (const [protocol, unconnected] of [['TCP'], ['UDP'], ['UDP', true]]) {
      const order = [];
      for (let i = 0; i < 6; i++)
        order.push((await from.probe(turns.clusterIP(protocol), { unconnected })).backend);
      // The node's sendto takes the fallback, which picks at random.
      const takesTurns = !(unconnected && from === node);
      assert.ok(
        order.every((each, i) => each && !(takesTurns && each === order[i - 1])),
        `${from.name} reached ${order}`,
      );

      const { backend } = await from.probe(sticky.clusterIP(protocol));
      const targets = [sticky.clusterIP(protocol), sticky.loadBalancer(protocol)];
      assert.deepEqual(await reach(from, targets, { unconnected }), [backend]);
    }
  }
});

test('NodePorts work on localhost, and that opens nothing else there', async (t) => {
  const targets = TRANSPORTS.map((protocol) => ({
    ...web.nodePort(node, protocol),
    address: '127.0.0.1',
  }));
  assert.deepEqual(await reach(node, targets), ['far', 'near']);

  const server = await node.serve({ addresses: ['127.0.0.1'], port: 7000 });
  const neighbour = await lab.addPod('neighbour', node, { serve: false });
  await neighbour.sysctl({ 'net.ipv4.conf.all.route_localnet': 1 });
  await neighbour.ip('address del 127.0.0.1/8 dev lo');
  await addRules(
    t,
    `chain raw { type filter hook prerouting priority raw; udp sport 7001 notrack; }
    chain arrived { type filter hook input priority -1; udp dport 7000 counter; }`,
  );
  for (const localPort of [7000, 7001])
    await neighbour.probe(udp('127.0.0.1', 7000), { localPort, timeoutMs: 300 });
  assert.match(await node.run(['nft', 'list', 'table', 'inet', 'guest']), /packets 2 /);
  assert.equal(await server.requests(), 0);
});

test("the node's UDP to its own NodePort with no endpoints is refused, until there is one", async () => {
  const service = await lab.expose('not-yet');
  const squatter = await node.serve({
    addresses: both(node.address),
    port: service.nodePortNumber,
  });
  const flows = await Promise.all(
    FAMILIES.map((family) => node.connect(service.nodePort(node, 'UDP', family))),
  );
  for (const flow of flows) {
    assert.equal(flow.first.verdict, 'refused');
    assert.equal((await flow.request()).verdict, 'refused');
  }
  await squatter.close();
  await service.update({ backends: [two] });
  for (const flow of flows)
    await eventually(async () => assert.equal((await flow.request()).backend, 'two'));
});

test('a tag is not applied once something has changed the destination', async (t) => {
  const other = await lab.expose('other', { backends: [one] });
  const [frontend, { IPv4: elsewhere }] = [web.clusterIPs.IPv4, other.clusterIPs];
  const rewrites = [
    [81, 82, two.address.IPv4, 8080, 'two'],
    [80, 83, two.address.IPv4, 8080, 'two'],
    [80, 84, elsewhere, 80, 'one'],
  ].map(([port, sourcePort, address, toPort, backend]) => ({
    port,
    sourcePort,
    address,
    toPort,
    backend,
  }));
  const there = rewrites.map(
    ({ sourcePort, address, toPort }) =>
      `ip daddr ${frontend} udp sport ${sourcePort} ip daddr set ${address} udp dport set ${toPort}`,
  );
  const back = rewrites.map(
    ({ sourcePort, port }) =>
      `udp dport ${sourcePort} ip saddr set ${frontend} udp sport set ${port}`,
  );
  await addRules(
    t,
    `chain there { type filter hook prerouting priority raw; ${there.join('; ')}; }
    chain back { type filter hook postrouting priority 300; ${back.join('; ')}; }`,
  );
  for (const { port, sourcePort, backend } of rewrites)
    assert.equal(
      (await pod.probe(udp(frontend, port), { localPort: sourcePort })).backend,
      backend,
    );
});

test('UDP flows of every kind leave a removed backend', async () => {
  const moving = await lab.expose('moving', { backends: [one] });
  const flows = await Promise.all([
    pod.connect(moving.clusterIP('UDP')),
    outsider.connect(moving.nodePort(node, 'UDP', 'IPv6')),
    node.connect(moving.clusterIP('UDP')),
    node.connect(moving.nodePort(node, 'UDP')),
    node.connect(moving.clusterIP('UDP', 'IPv6'), { unconnected: true }),
  ]);
  assert.deepEqual(new Set(flows.map(({ first }) => first.backend)), new Set(['one']));
  await moving.update({ backends: [two] });
  for (const flow of flows) {
    await eventually(async () =>
      assert.equal((await flow.request({ timeoutMs: 300 })).backend, 'two'),
    );
  }
});

test('flow list and top show what netfilter translates', async () => {
  const shown = await lab.expose('shown', { backends: [two] });
  const held = await Promise.all([pod, node].map((from) => from.connect(shown.clusterIP())));
  const flows = await json('flow', 'list', '--service=shown');
  assert.deepEqual(
    flows.map(({ frontend, backend, state }) => [frontend.address, backend.address, state]),
    held.map(() => [shown.clusterIPs.IPv4, two.address.IPv4, 'established']),
  );
  const { first } = await outsider.connect(shown.nodePort(node));
  const [masqueraded] = await json(
    'flow',
    'list',
    `--address=${outsider.address.IPv4}`,
    '--service=shown',
  );
  assert.deepEqual(masqueraded.seenAs, { address: first.source, port: first.sourcePort });

  const { stdout } = await agent.cli('top', '--count=1', '--interval=100ms', '--service=shown');
  assert.match(stdout, /shown/);
});
