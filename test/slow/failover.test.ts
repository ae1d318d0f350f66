// With no agent, the programs alone decide whether kube-proxy should have new connections.
import assert from 'node:assert/strict';
import { test } from 'node:test';
import { setTimeout as sleep } from 'node:timers/promises';
import { eventually, Lab, TRANSPORTS } from '../lab/index.ts';

const STALE_AFTER_MS = 30_000;

// The nodes differ in their NAT mode, in whether kube-proxy runs, and in how the agent ends.
const lab = await Lab.start({ nodes: 4, proxy: 'none' });
const [bpf, netfilter, alone, frozen] = lab.nodes;
bpf.kubeProxy.mode = 'nftables';
await Promise.all([bpf, netfilter].map((node) => node.kubeProxy.start()));
const pods = await Promise.all(lab.nodes.map((node) => lab.addPod(`client${node.number}`, node)));
const [old, next] = await Promise.all([lab.addPod('old', bpf), lab.addPod('next', alone)]);
const web = await lab.expose('web', { backends: [old] });

async function startAgent(node) {
  node.holdfast.launch([`--nat=${node === netfilter ? 'netfilter' : 'bpf'}`]);
  await eventually(async () => assert.equal((await node.holdfast.cli('status')).status, 0));
}

/** What new connections reach from the node and from its pod. */
async function reached(node) {
  const pod = pods[lab.nodes.indexOf(node)];
  // Under BPF NAT, the node's own UDP meets kube-proxy's rules before any hook.
  const fromNode = node === bpf ? ['TCP'] : TRANSPORTS;
  const surveys = [
    ...TRANSPORTS.map((protocol) => pod.survey(web.clusterIP(protocol), 4)),
    ...fromNode.map((protocol) => node.survey(web.clusterIP(protocol), 4)),
  ];
  return [...new Set((await Promise.all(surveys)).flat())];
}

test('stale tables yield to a live kube-proxy, and to nothing else', async () => {
  await Promise.all(lab.nodes.map(startAgent));
  const held = await Promise.all(pods.map((pod) => pod.connect(web.clusterIP())));
  await Promise.all([bpf, netfilter, alone].map((node) => node.holdfast.stop('SIGTERM')));
  process.kill(frozen.holdfast.daemon.pid, 'SIGSTOP');
  const goneAt = performance.now();
  await web.write({ backends: [next] });

  await sleep(STALE_AFTER_MS / 3);
  // It has no hook, so it is served in its sockets, which cannot look for kube-proxy.
  const newborn = await lab.addPod('newborn', bpf, { serve: false });
  assert.deepEqual(await newborn.survey(web.clusterIP(), 1), ['old']);
  for (const node of lab.nodes) assert.deepEqual(await reached(node), ['old'], node.name);
  await sleep(goneAt + STALE_AFTER_MS + 500 - performance.now());
  assert.deepEqual(await newborn.survey(web.clusterIP(), 1), ['next']);
  for (const node of [bpf, netfilter]) assert.deepEqual(await reached(node), ['next'], node.name);
  for (const node of [alone, frozen]) assert.deepEqual(await reached(node), ['old'], node.name);
  for (const connection of held) assert.deepEqual(await connection.request(), connection.first);
});

test('the tables serve again when kube-proxy goes, or the agent returns', async () => {
  await bpf.kubeProxy.stop();
  await eventually(async () => assert.deepEqual(await reached(bpf), ['old']));

  await startAgent(netfilter);
  process.kill(netfilter.kubeProxy.daemon.pid, 'SIGSTOP');
  await web.write({ backends: [old] });
  await eventually(async () => assert.deepEqual(await reached(netfilter), ['old']));
});
