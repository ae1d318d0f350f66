// The settings of the shipped pod, from folders laid out as its mounts are.
import assert from 'node:assert/strict';
import { existsSync, mkdirSync, rmSync, writeFileSync } from 'node:fs';
import { dirname, join } from 'node:path';
import { test } from 'node:test';
import { loadConfig, loadConfigLikeAgent } from '../../src/config/load.ts';
import { keepKubeProxyConfig } from '../../src/config/pod.ts';
import { scratchFolder } from './kube/fixtures.ts';

const HEADER = 'apiVersion: kubeproxy.config.k8s.io/v1alpha1\nkind: KubeProxyConfiguration\n';
const PLACES = { 'bpf-root': '/bpf', 'api-socket': '/api.sock' };
const KUBEADM = {
  'etc/kube-proxy/config.conf': `${HEADER}clusterCIDR: 10.244.0.0/16
clientConnection: {kubeconfig: /var/lib/kube-proxy/kubeconfig.conf, qps: 7}
featureGates: {AllowServiceExternalIPs: false}
nftables: {masqueradeBit: 3}
iptables: {masqueradeAll: true}`,
  'etc/kube-proxy/kubeconfig.conf':
    'clusters:\r\n- cluster:\r\n    server: "https://api.test:6443"',
};
const PODS = { mode: 'ClusterCIDR', cidrs: [{ address: '10.244.0.0', length: 16 }] };

function pod(files: Record<string, string>) {
  const root = scratchFolder();
  for (const [name, content] of Object.entries(files)) {
    mkdirSync(dirname(join(root, name)), { recursive: true });
    writeFileSync(join(root, name), content);
  }
  return { root, load: () => loadConfig({ 'pod-config': true }, PLACES, root) };
}

test("Holdfast's fields are merged over kube-proxy's", async () => {
  const { root, load } = pod({
    ...KUBEADM,
    'etc/holdfast/api-servers': 'https://a:6443,https://b:6443\n',
    'etc/holdfast/config.conf': `${HEADER}metricsBindAddress: 0.0.0.0:9\nmode: nftables
clientConnection: {burst: 20}\nfeatureGates: {PreferSameTrafficDistribution: false}`,
  });
  const { config, warnings } = await load();
  assert.deepEqual([config.detectLocal, config.metricsAddress?.port, warnings], [PODS, 9, []]);
  assert.deepEqual([config.allowExternalIPs, config.preferSameNode], [false, false]);
  assert.deepEqual([config.masqueradeBit, config.masqueradeAll], [3, false]);
  assert.deepEqual(config.source, {
    kind: 'api',
    kubeconfig: join(root, 'etc/kube-proxy/kubeconfig.conf'),
    masters: ['https://a:6443', 'https://b:6443'],
    qps: 7,
    burst: 20,
  });
});

test("the node's copy stands in once kube-proxy's ConfigMap is deleted", async () => {
  const { root, load } = pod(KUBEADM);
  await keepKubeProxyConfig(root);
  const before = await load();
  rmSync(join(root, 'etc/kube-proxy'), { recursive: true });
  await keepKubeProxyConfig(root);
  assert.deepEqual(await load(), before);
  assert.deepEqual(
    [before.config.detectLocal, before.options.master],
    [PODS, ['https://api.test:6443']],
  );
});

test('a missing address is warned of, and a mistake is blamed on its file', async () => {
  assert.match((await pod({}).load()).warnings.join(), /real address is unknown/);
  await assert.rejects(
    pod({ 'etc/holdfast/api-servers': 'ftp://a' }).load(),
    /api-servers: .*"ftp/,
  );
  const wrong = pod({ ...KUBEADM, 'etc/holdfast/config.conf': `${HEADER}mode: x` });
  await assert.rejects(wrong.load(), /etc\/holdfast\/config.conf: mode/);
});

test("doctor gets the settings of the pod's agent, under its own flags, and writes nothing", async () => {
  const argv =
    'node /usr/local/bin/holdfast agent --pod-config --hostname-override=n7 --nat=netfilter --bpf-root=/b ';
  const { root } = pod({ ...KUBEADM, 'proc/1/cmdline': argv.replaceAll(' ', '\0') });
  const { config } = await loadConfigLikeAgent({ nat: 'bpf' }, PLACES, root);
  assert.deepEqual(
    [config.nodeName, config.detectLocal, config.nat, config.bpfRoot],
    ['n7', PODS, 'bpf', '/b'],
  );
  assert.equal(existsSync(join(root, 'var')), false);

  const host = pod({ ...KUBEADM, 'proc/1/cmdline': '/sbin/init\0' });
  assert.equal((await loadConfigLikeAgent({}, PLACES, host.root)).config.detectLocal.mode, 'None');
});
