// Flags and files mean what they mean to the real kube-proxy, which can print what it understood.
import assert from 'node:assert/strict';
import { readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { test } from 'node:test';
import { load } from 'js-yaml';
import { AGENT_FLAGS } from '../../src/config/agent-flags.ts';
import { formatConfigFile, parseConfigFile } from '../../src/config/config-file.ts';
import { parseFlags } from '../../src/config/flags.ts';
import { readConfigFile } from '../../src/config/read-config.ts';
import { mergeOptions, toAgentConfig } from '../../src/config/resolve.ts';
import { attempt, run, scratchDirectory } from '../lab/index.ts';

const HEADER = 'apiVersion: kubeproxy.config.k8s.io/v1alpha1\nkind: KubeProxyConfiguration\n';
const HOST = { hostname: 'node', bpfRoot: '', apiSocket: '' };

function fileOf(content) {
  const path = join(scratchDirectory('config'), 'config.conf');
  writeFileSync(path, content);
  return path;
}

async function ours(argv) {
  const { given } = parseFlags(AGENT_FLAGS, argv);
  const file = given.config ? await readConfigFile(given.config) : undefined;
  const merged = mergeOptions(given, file);
  return { ...merged, file, config: toAgentConfig(merged.options, HOST) };
}

/** kube-proxy's configuration with every default filled in; undefined if it refuses. */
async function theirs(argv) {
  const output = fileOf('');
  const { status } = await attempt(['kube-proxy', `--write-config-to=${output}`, ...argv]);
  return status === 0 ? readFileSync(output, 'utf8') : undefined;
}

async function assertSameMeaning(argv) {
  const real = parseConfigFile('real', await theirs(argv));
  assert.deepEqual(real.warnings, [], 'every field that kube-proxy writes is known');
  assert.deepEqual((await ours(argv)).config, toAgentConfig(mergeOptions({}, real).options, HOST));
}

test('every flag in kube-proxy --help is accepted', async () => {
  const names = [
    ...(await run(['kube-proxy', '--help'])).matchAll(/^ +(?:-\w, )?--([\w-]+)/gm),
  ].map(([, name]) => name);
  assert.ok(names.length > 50);
  assert.deepEqual(
    names.filter((name) => !(name in AGENT_FLAGS)),
    ['help'],
  );
});

test('the defaults are the same, field by field', async () => {
  const real = load(await theirs([]));
  const own = load(formatConfigFile((await ours([])).options));
  // kube-proxy blanks the periods of the modes that are not in use.
  Object.assign(own.ipvs, { syncPeriod: '0s', minSyncPeriod: '0s' });
  for (const [key, value] of Object.entries(own)) {
    const section = typeof value === 'object' && value !== null ? Object.entries(value) : undefined;
    if (!section) assert.equal(value, real[key], key);
    for (const [field, inner] of section ?? [])
      assert.deepEqual(inner, real[key][field] ?? [], `${key}.${field}`);
  }
});

test("kubeadm's configuration is read without a warning", async () => {
  const printed = await run([
    'kubeadm',
    'config',
    'print',
    'init-defaults',
    '--component-configs=KubeProxyConfiguration',
  ]);
  const argv = ['--config', fileOf(printed.split('---\n').at(-1)), '--hostname-override=Node1'];
  const { config, ignored, file } = await ours(argv);
  assert.deepEqual([ignored, file.warnings], [[], []]);
  assert.equal(config.source.kubeconfig, '/var/lib/kube-proxy/kubeconfig.conf');
  await assertSameMeaning(argv);
});

for (const line of [
  '--proxy-mode nftables --masquerade-all --iptables-sync-period=1m30s',
  '--proxy-mode=ipvs --iptables-sync-period=5s --ipvs-sync-period=7s --ipvs-exclude-cidrs=10.0.0.0/8',
  '--cluster_cidr=fd00::/48,10.244.0.1/16 --nodeport-addresses=10.0.0.0/8 --nodeport-addresses="fd00::/8"',
  '--bind-address=fd00::1 --healthz-port=99 --metrics-bind-address=[::]:9 --iptables-localhost-nodeports=F',
  '--conntrack-min=0x100000 --conntrack-udp-timeout=1.5m --conntrack-tcp-timeout-close-wait=0 --oom-score-adj=-010',
  '--detect-local-mode=InterfaceNamePrefix --pod-interface-name-prefix=cali -v2 --logging-format=json',
  '--feature-gates=PreferSameTrafficDistribution=false --kube-api-qps=0 --hostname-override=UP',
]) {
  test(`flags: ${line}`, () => assertSameMeaning(line.split(' ')));
}

for (const fields of [
  'bindAddress: "::"',
  'mode: nftables\niptables: {masqueradeAll: true, syncPeriod: 5s}',
  'mode: ipvs\nmode: nftables\nMode: ipvs\nbindAddressHardFail: yes\noomScoreAdj: 010',
  'metricsBindAddress: 0.0.0.0\nconntrack: {maxPerCore: 0, tcpEstablishedTimeout: 0s, min: null}',
  'hostnameOverride: a\nlogging: {verbosity: 1}\niptables: {localhostNodePorts: false}',
]) {
  const flags = [
    '--cluster-cidr=10.0.0.0/8',
    '--masquerade-all',
    '--kubeconfig=/k',
    '--hostname-override=b',
    '-v=3',
  ];
  test(`file: ${JSON.stringify(fields)}`, () =>
    assertSameMeaning([`--config=${fileOf(HEADER + fields)}`, ...flags]));
}

test('what kube-proxy refuses is refused', async () => {
  const flags = [
    '--proxy-mode=IPTABLES',
    '--metrics-bind-address=:80',
    '--healthz-bind-address=1.2.3.4:0',
    '--iptables-sync-period=0',
    '--cluster-cidr=1.0.0.0/8,2.0.0.0/8',
    '--nodeport-addresses=first,1.0.0.0/8',
    '--detect-local-mode=BridgeInterface',
    '--oom-score-adj=1001',
    '--iptables-masquerade-bit=32',
    '--conntrack-min=-1',
    '--no-such-flag',
  ];
  const files = [
    'configSyncPeriod: 5',
    'hostnameOverride: 5',
    'oomScoreAdj: "5"',
    'iptables: {syncPeriod: ""}',
    'bindAddress: here',
  ];
  for (const flag of [...flags, ...files.map((fields) => `--config=${fileOf(HEADER + fields)}`)]) {
    assert.equal(await theirs([flag]), undefined, flag);
    await assert.rejects(ours([flag]), { name: 'HoldfastError' }, flag);
  }
});
