import assert from 'node:assert/strict';
import { readdirSync } from 'node:fs';
import { test } from 'node:test';
import { Lab, scratchDirectory } from '../lab/index.ts';
import { snapshotOf } from '../lab/pins.ts';

const lab = await Lab.start({ nodes: 1, source: 'manifests' });
const [node] = lab.nodes;
const [client, server] = await Promise.all([
  lab.addPod('client', node),
  lab.addPod('server', node),
]);
const web = await lab.expose('web', { backends: [server] });
const before = await snapshotOf(node);

/** Starts another agent, which must end with one message and leave the datapath as it was. */
async function refusal({ wrapper = [], flags = [], host = node }) {
  const { status, stderr } = await host.attempt([
    ...wrapper,
    ...node.holdfast.program,
    'agent',
    ...node.source.flags,
    `--bpf-root=${node.holdfast.bpfRoot}`,
    `--api-socket=${node.holdfast.apiSocket}`,
    `--state-dir=${node.holdfast.stateDir}`,
    `--cgroup-root=${node.cgroup}`,
    '--conntrack-max-per-core=0',
    '--oom-score-adj=0',
    ...flags,
  ]);
  assert.deepEqual(await snapshotOf(node), before);
  assert.equal((await client.probe(web.clusterIP())).backend, 'server');
  const messages = stderr.split('\n').filter((line) => line && !/^\S+ INFO /.test(line));
  assert.equal(messages.length, 1, stderr);
  return `${status} ${messages[0]}`;
}

test('a second agent is turned away, and the first goes on', async () => {
  assert.match(await refusal({}), /^6 holdfast: another Holdfast agent is using .* Stop it first/);
  await node.holdfast.ready();
  await node.holdfast.stop();
});

test('missing privileges are named', async () => {
  const wrapper = ['setpriv', '--bounding-set=-sys_admin,-bpf,-net_admin'];
  assert.match(
    await refusal({ wrapper }),
    /^4 .*privileges.*\(CAP_BPF, CAP_NET_ADMIN\)\. Run it as root/,
  );
});

test('a folder that is no BPF file system is left empty', async () => {
  const folder = scratchDirectory('plain');
  const message = await refusal({ flags: [`--bpf-root=${folder}`] });
  assert.match(message, /^4 .* is not a BPF file system\. .*"mount -t bpf bpf /);
  assert.deepEqual(readdirSync(folder), []);
});

test('an old kernel is refused', async () => {
  const wrapper = ['setarch', '--uname-2.6'];
  assert.match(await refusal({ wrapper }), /^4 holdfast: Linux 2\.6\S+ is too old: .* needs 6\.1/);
});

test('a --cgroup-root that is no cgroup is refused', async () => {
  const flags = [`--cgroup-root=${scratchDirectory('plain')}`];
  assert.match(await refusal({ flags }), /^4 .* is not a cgroup2 folder\. Mount one/);
});

test("an agent in a pod's network does not take the node's pins", async () => {
  assert.match(
    await refusal({ host: client }),
    /^6 .*another network namespace.*hostNetwork: true/,
  );
});
