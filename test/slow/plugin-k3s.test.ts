// `why` on k3s's network, which bridges, tunnels and rejects where Calico routes and drops.
import assert from 'node:assert/strict';
import { describe, test } from 'node:test';
import { Lab } from '../lab/index.ts';
import { LabPlugin } from '../lab/plugin.ts';

const lab = await Lab.start({ network: 'k3s', flags: ['--nat=bpf'] });
const [node1, node2] = lab.nodes;
const plugin = await LabPlugin.start(lab);
const [client, caged, near, server, guarded, gone, mute, host] = await Promise.all([
  ...['client', 'caged', 'near'].map((name) => plugin.addPod(name, node1)),
  ...['server', 'guarded', 'gone', 'mute'].map((name) => plugin.addPod(name, node2)),
  plugin.addPod('host', node2, { hostNetwork: true }),
]);
for (const pod of [near, server, guarded, gone, mute, host]) await plugin.expose(pod.name, pod);
await plugin.expose('misaimed', server, { targetPort: 9090 });
await plugin.expose('six', server, { families: ['IPv6'] });
await plugin.expose('edge', server, { externalTrafficPolicy: 'Local' });
await plugin.deny(caged, 'Egress');
await plugin.deny(guarded, 'Ingress');
await gone.ip('link set eth0 down');
await node2.ip('neighbour flush all');
await mute.nft(
  'add table inet mute\nadd chain inet mute in { type filter hook input priority 0; }\nadd rule inet mute in tcp dport 8080 drop',
);

async function assertWhy(words, cause, sentence) {
  const { stdout, stderr } = await plugin.run('why', ...words.split(' '), '-o', 'json');
  assert.equal(stderr, '');
  const answer = JSON.parse(stdout);
  assert.equal(answer.cause, cause, JSON.stringify(answer));
  assert.match(answer.sentence, sentence);
}

describe('why', { concurrency: 2 }, () => {
  for (const [words, cause, sentence] of [
    ['client server', 'ok', /server on node2 answered/],
    ['client near', 'ok', /near on node1 answered/],
    ['client six', 'ok', /server on node2 answered/],
    ['client host', 'ok', /host on node2 answered/],
    ['client server --proto=udp', 'ok', /server on node2 answered/],
    [`${client.address.IPv4} server --frontend=node-port`, 'ok', /^default\/client reaches/],
    ['node/node1 server', 'ok', /^node\/node1 reaches.*server on node2/],
    ['198.51.100.7 edge', 'ok', /node2 would forward.*untried is the way to node2/],
    ['198.51.100.7 edge --via=node1', 'local-policy', /externalTrafficPolicy/],
    ['client misaimed', 'wrong-target-port', /only on 8080/],
    ['client misaimed --proto=udp', 'wrong-target-port', /only on 8080/],
    ['node/node1 misaimed', 'wrong-target-port', /only on 8080/],
    ['caged server', 'egress-policy', /deny-caged/],
    ['caged near', 'egress-policy', /deny-caged/],
    ['client guarded', 'ingress-policy', /deny-guarded/],
    ['server guarded', 'ingress-policy', /deny-guarded/],
    ['client gone', 'backend-down', /gone is down or gone/],
    ['client mute', 'backend-silent', /reaches mute on node2, which does not answer/],
    ['client server:81', 'no-such-port', /80\/TCP/],
    ['client nothing', 'no-service', /no Service nothing/],
  ]) {
    test(`${words}: ${cause}`, () => assertWhy(words, cause, sentence));
  }
});

test('without the opt-in, the node stands in for the pod, and says so', async () => {
  plugin.podProbes = false;
  await assertWhy('client server', 'ok', /untried is the pod's own way out/);
  await assertWhy('client misaimed', 'wrong-target-port', /more than loopback/);
  plugin.podProbes = true;
});

test('a tunnel that is blocked in one direction, and then the other', async () => {
  const block = `add table inet cut\nadd chain inet cut out { type filter hook output priority 0; }\nadd rule inet cut out udp dport 8472 drop`;
  await node2.nft(block);
  await assertWhy('client server', 'no-route-back', /route back to node1/);
  await node1.nft(block);
  await assertWhy(
    'client server',
    'no-route',
    /leaves node1 by flannel.1 and never arrives at node2/,
  );
});
