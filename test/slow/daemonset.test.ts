// The shipped image and manifests on a real kubelet, by the commands in docs/install.md.
// Each test goes on from where the one before left the cluster.
import './cluster/images.ts';
import assert from 'node:assert/strict';
import { existsSync, rmSync } from 'node:fs';
import { join } from 'node:path';
import { test } from 'node:test';
import { buildSync } from 'esbuild';
import { both, eventually, PROJECT_ROOT, run, tcp, udp, waitFor } from '../lab/index.ts';
import { Cluster, PATIENCE } from './cluster/cluster.ts';

const CLUSTER_IPS = ['10.96.0.80', 'fd00:96::80'];
const inProject = (path) => join(PROJECT_ROOT, path);
const targetsAt = (addresses, port) => addresses.flatMap((ip) => [tcp(ip, port), udp(ip, port)]);

const cluster = await Cluster.start();
const { lab, node } = cluster;
const kubectl = cluster.kubectl.bind(cluster);
const agent = (command) => kubectl(`exec daemonset/holdfast -- ${command}`);
const agentLog = () => kubectl('logs daemonset/holdfast');
const serviceRules = async () => (await node.run(['iptables-nft-save'])).includes('KUBE-SVC-');
const healthPortOwner = async () =>
  (await node.get('http://127.0.0.1:10256/healthz')).headers.server ?? 'kube-proxy';

await deployWorkloads();
const clients = [
  [await cluster.enterPod('client'), targetsAt(CLUSTER_IPS, 80)],
  [await lab.addOutsider('outsider'), targetsAt(both(node.address), 30080)],
];
await servedBy(await webPods());
const kubeProxyConfig = await cluster.get('configmap/kube-proxy');

async function deployWorkloads() {
  const entryPoints = [inProject('test/slow/cluster/echo-pod.ts')];
  const [script] = buildSync({
    entryPoints,
    bundle: true,
    platform: 'node',
    write: false,
  }).outputFiles;
  await kubectl(['create', 'configmap', 'echo', `--from-literal=echo.cjs=${script.text}`]);
  await eventually(() => kubectl('get serviceaccount/default'), PATIENCE);
  await kubectl(['apply', '-f', inProject('test/slow/cluster/workloads.yaml')]);
  await cluster.rolledOut('deployment/web');
}

async function webPods() {
  const { items } = await cluster.get('pods --selector=app=web');
  return items.map(({ metadata }) => metadata.name).sort();
}

function servedBy(pods) {
  return eventually(async () => {
    for (const [client, targets] of clients) {
      for (const target of targets) {
        assert.deepEqual(await client.survey(target, 64, { timeoutMs: 2000 }), pods);
      }
    }
  }, PATIENCE);
}

/** Runs `change` under load from every client: on new sockets and, if `hold`, on lasting ones. */
async function withoutLoss(change, { hold = true } = {}) {
  const loads = await Promise.all(
    clients.flatMap(([client, targets]) =>
      (hold ? [false, true] : [false]).map((hold) =>
        client.startLoad(targets, { hold, intervalMs: 100 }),
      ),
    ),
  );
  const advance = () => Promise.all(loads.map((load) => load.advance(20)));
  let reports;
  try {
    await advance();
    await change();
    await advance();
  } finally {
    reports = await Promise.all(loads.map((load) => load.stop()));
  }
  assert.deepEqual(
    reports.flatMap(({ failures }) => failures),
    [],
  );
}

test('the manifest takes over from kube-proxy with no loss', () =>
  withoutLoss(async () => {
    await kubectl(['apply', '-f', inProject('deploy/holdfast.yaml')]);
    await cluster.rolledOut('daemonset/holdfast');
    assert.equal(await healthPortOwner(), 'kube-proxy');
    assert.ok(await serviceRules());

    await cluster.patchKubeProxy({ nodeSelector: { 'holdfast.io/kube-proxy': 'on' } });
    await waitFor("kube-proxy's rules to go", async () => !(await serviceRules()), PATIENCE);
    await eventually(async () => assert.equal(await healthPortOwner(), 'holdfast'));
  }));

test('a process in a real pod, and one on the node, reach the Service', async () => {
  const shell = ['exec', 'client', '--', '/busybox', 'sh', '-c'];
  const request = `echo hello | /busybox nc ${CLUSTER_IPS[0]} 80`;
  const { podIP } = (await cluster.get('pod/client')).status;
  assert.match(await kubectl([...shell, request]), new RegExp(`^web-\\S+ ${podIP} \\d+ hello`));

  for (const target of [...targetsAt(CLUSTER_IPS, 80), tcp('127.0.0.1', 30080)]) {
    assert.deepEqual(await node.survey(target), await webPods());
  }
  assert.match(await run(['bpftool', 'cgroup', 'show', node.cgroup]), /connect/);
  clients.push([node, targetsAt(CLUSTER_IPS, 80)]);
});

test('the container has Node 24, no compiler and three capabilities, and needs no more', async () => {
  assert.match(await agent('node --version'), /^v24\./);
  const programs = (await agent('ls /usr/bin /usr/local/bin')).split('\n');
  assert.deepEqual(
    programs.filter((name) => /^(cc|gcc|g\+\+|clang|cmake|make|npm)(-\d+)?$/.test(name)),
    [],
  );
  const [NET_ADMIN, NET_RAW, SYS_ADMIN] = [12, 13, 21].map((bit) => 1 << bit);
  const [, effective] = /^CapEff:\s+(\w+)/m.exec(await agent('cat /proc/1/status'));
  assert.equal(parseInt(effective, 16), NET_ADMIN | NET_RAW | SYS_ADMIN);

  assert.match(await agent('holdfast service list'), /kube-system\/web/);
  assert.doesNotMatch(await agentLog(), /Could not|EPERM|EACCES|EROFS|forbidden|not installed/);
});

test("a restart loses nothing, even once kube-proxy's ConfigMap is deleted", async () => {
  const uid = async () =>
    (await cluster.get('pods --selector=app.kubernetes.io/name=holdfast')).items[0].metadata.uid;
  const before = await uid();
  await withoutLoss(async () => {
    await kubectl('delete configmap/kube-proxy');
    await kubectl('rollout restart daemonset/holdfast');
    await cluster.rolledOut('daemonset/holdfast');
  });
  assert.notEqual(await uid(), before);
  assert.equal(await agent('ls /etc/kube-proxy'), '');
  assert.match((await node.get('http://127.0.0.1:10249/configz')).body, /10\.244\.0\.0\/16/);

  await kubectl('scale deployment/web --replicas=3');
  await cluster.rolledOut('deployment/web');
  await servedBy(await webPods());
});

test('uninstall.yaml hands the node back to kube-proxy with no failed request', async () => {
  // kube-proxy alone fails a few of the node's own connections.
  clients.pop();
  const { name, namespace } = kubeProxyConfig.metadata;
  await kubectl(
    'create -f -',
    JSON.stringify({ ...kubeProxyConfig, metadata: { name, namespace } }),
  );
  const pins = join(cluster.root, 'sys/fs/bpf/holdfast');
  assert.ok(existsSync(pins));

  const handBack = async () => {
    await cluster.patchKubeProxy({ nodeSelector: { 'holdfast.io/kube-proxy': null } });
    await cluster.rolledOut('daemonset/kube-proxy');
    await kubectl(['apply', '-f', inProject('deploy/uninstall.yaml')]);
    await cluster.rolledOut('daemonset/holdfast');
    await kubectl(['delete', '-f', inProject('deploy/uninstall.yaml'), '--cascade=foreground']);
  };
  await withoutLoss(handBack, { hold: false });
  assert.ok(!existsSync(pins));
  assert.equal(await run(['bpftool', 'cgroup', 'show', node.cgroup]), '');
});

test('a new node says so when it cannot find the API server, and is told by a ConfigMap', async () => {
  await kubectl('delete daemonset/kube-proxy configmap/kube-proxy --cascade=foreground');
  rmSync(join(cluster.root, 'var/lib/holdfast'), { recursive: true });
  await kubectl(['apply', '-f', inProject('deploy/holdfast.yaml')]);
  await eventually(async () => {
    assert.match(await agentLog(), /real address is unknown.*create configmap holdfast/s);
    const { status, body } = await node.get('http://127.0.0.1:10266/readyz');
    assert.equal(status, 503);
    assert.match(body, /ClusterIP works only once/);
  }, PATIENCE);

  await kubectl(`create configmap holdfast --from-literal=api-servers=${cluster.server}`);
  await kubectl('rollout restart daemonset/holdfast');
  await cluster.rolledOut('daemonset/holdfast');
  await servedBy(await webPods());
});
