import assert from 'node:assert/strict';
import { readdirSync, readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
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

/** Runs a command where the kernel's BTF lacks these functions, after a shell command. */
function kernelWithout(names, setUp = 'true') {
  const btf = readFileSync('/sys/kernel/btf/vmlinux');
  for (const name of names) {
    const at = btf.indexOf(`\0${name}\0`);
    if (at >= 0) btf.write('X', at + 1);
  }
  const folder = scratchDirectory('btf');
  writeFileSync(join(folder, 'vmlinux'), btf);
  const script = `mount --bind "$0" /sys/kernel/btf; ${setUp}; exec "$@"`;
  return ['unshare', '--mount', 'sh', '-ec', script, folder];
}

async function doctorSays(check, wrapper) {
  const command = [...node.holdfast.program, 'doctor', '--json', `--cgroup-root=${node.cgroup}`];
  const { stdout } = await node.attempt([...wrapper, ...command]);
  return JSON.parse(stdout)
    .flatMap((each) => (each.check === check ? `${each.status} ${each.detail}` : []))
    .join('\n');
}

test('a kernel is judged by its features, and each that it lacks is named', async () => {
  const wrapper = kernelWithout(['bpf_loop', 'bpf_timer_init']);
  assert.match(await refusal({ wrapper }), /^4 holdfast: Linux \S+ lacks the bpf_loop.*BPF timers/);
  assert.match(await doctorSays('kernel', ['setarch', '--uname-2.6']), /^(ok|warn) Linux 2\.6/);
});

test('doctor names a lack of tcx, and of module BTF', async () => {
  const asModule = `mount -t tmpfs tmpfs /sys/module; mkdir /sys/module/nf_conntrack
    touch /sys/module/nf_conntrack/initstate`;
  const wrapper = kernelWithout(['tcx_link_attach', 'bpf_skb_ct_lookup'], asModule);
  assert.match(await doctorSays('kernel', wrapper), /no tcx.*\nwarn .*module has no BTF/);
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
