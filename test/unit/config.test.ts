import assert from 'node:assert/strict';
import { mkdtempSync, renameSync, rmSync, symlinkSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { after, test } from 'node:test';
import { setTimeout } from 'node:timers/promises';
import fc from 'fast-check';
import { dump } from 'js-yaml';
import { AGENT_FLAGS } from '../../src/config/agent-flags.ts';
import { formatConfigFile, parseConfigFile } from '../../src/config/config-file.ts';
import { parseFlags } from '../../src/config/flags.ts';
import { SETTING_ENTRIES } from '../../src/config/kube-proxy-settings.ts';
import { nodePortRanges } from '../../src/config/node-port-addresses.ts';
import { readConfigFile } from '../../src/config/read-config.ts';
import { mergeOptions, toAgentConfig } from '../../src/config/resolve.ts';
import { watchConfigFile } from '../../src/config/watch-config.ts';
import { HoldfastError } from '../../src/errors.ts';
import { formatCidr } from '../../src/net/cidr.ts';

const seed = 1;
const HEADER = 'apiVersion: kubeproxy.config.k8s.io/v1alpha1\nkind: KubeProxyConfiguration\n';
const HOST = { hostname: 'Worker-1', bpfRoot: '/bpf', apiSocket: '/api.sock' };
const folder = mkdtempSync(join(tmpdir(), 'holdfast-config-'));
after(() => rmSync(folder, { recursive: true }));

function resolve(argv: string[], fields?: string) {
  const file = fields === undefined ? undefined : parseConfigFile('c.yaml', HEADER + fields);
  const merged = mergeOptions(parseFlags(AGENT_FLAGS, argv).given, file);
  return { ...merged, warnings: file?.warnings, config: toAgentConfig(merged.options, HOST) };
}

test('with nothing set, the defaults are those of iptables mode', () => {
  const { config, ignored } = resolve([]);
  assert.equal(config.nodeName, 'worker-1');
  assert.deepEqual(config.detectLocal, { mode: 'None' });
  assert.deepEqual(config.nodePortAddresses, []);
  assert.equal(config.localhostNodePorts, true);
  assert.deepEqual(config.flowTimeouts, {
    tcpEstablished: 86400,
    tcpCloseWait: 3600,
    udp: 0,
    udpStream: 0,
  });
  assert.deepEqual([config.minFlows, config.maxFlows], [131072, undefined]);
  assert.deepEqual(ignored, []);
});

test('the mode picks its own section and defaults', () => {
  const sections =
    'iptables: {syncPeriod: 1s, masqueradeAll: true}\nipvs: {syncPeriod: 2s}\nnftables: {syncPeriod: 3s}\n';
  const summary = (mode) => {
    const { config } = resolve([], `${sections}mode: ${mode}`);
    return [
      config.syncPeriodMs,
      config.masqueradeAll,
      config.localhostNodePorts,
      config.nodePortAddresses,
    ];
  };
  assert.deepEqual(summary('iptables'), [1000, true, true, []]);
  assert.deepEqual(summary('ipvs'), [2000, true, false, []]);
  assert.deepEqual(summary('nftables'), [3000, false, false, ['primary']]);
});

test('a file replaces every flag that has a field, even a field that it omits', () => {
  const { config, overridden } = resolve(
    [
      '--kubeconfig=/k',
      '--cluster-cidr=10.0.0.0/8',
      '--hostname-override= A ',
      '-v4',
      '--master=a:6443,http://b',
      '--master=c',
      '--xdp=native',
    ],
    'hostnameOverride: b\nlogging: {verbosity: 1, format: json}',
  );
  assert.deepEqual(overridden, ['--kubeconfig', '--cluster-cidr']);
  assert.deepEqual(config.source, {
    kind: 'api',
    kubeconfig: undefined,
    masters: ['https://a:6443', 'http://b', 'https://c'],
    qps: 5,
    burst: 10,
  });
  assert.deepEqual(config.detectLocal, { mode: 'None' });
  assert.equal(config.nodeName, 'a');
  assert.deepEqual(config.logging, { verbosity: 4, format: 'json' });
  assert.equal(config.xdp, 'native');
});

test('an empty flag turns a listener off, and an empty field means its default', () => {
  assert.equal(resolve(['--healthz-bind-address=']).config.healthzAddress, undefined);
  assert.equal(resolve([], 'healthzBindAddress: ""').config.healthzAddress.port, 10256);
});

test('settings with no meaning are listed, placeholders are not', () => {
  assert.deepEqual(resolve(['--profiling', '--vmodule=a=1']).ignored, ['--profiling', '--vmodule']);
  const fields =
    'ipvs: {strictARP: true, tcpTimeout: 0s}\nconfigSyncPeriod: 15m\nportRange: 1-2\nwinkernel: {sourceVip: ""}';
  assert.deepEqual(resolve([], fields).ignored, ['ipvs.strictARP', 'portRange']);
});

test('nodePortAddresses mixes keywords with ranges', () => {
  const served = (list: string) => {
    const { config } = resolve([], `mode: nftables\nnodePortAddresses: [${list}]`);
    const ranges = [
      ...nodePortRanges(config.nodePortAddresses, 'IPv4', '192.0.2.1'),
      ...nodePortRanges(config.nodePortAddresses, 'IPv6', undefined),
    ];
    return [ranges.map(formatCidr).join(' '), config.localhostNodePorts];
  };
  assert.deepEqual(served(''), ['192.0.2.1/32 ::/0', false]);
  assert.deepEqual(served('primary, localhost'), ['192.0.2.1/32 127.0.0.0/8 ::1/128', true]);
  assert.deepEqual(served('10.0.0.0/8, primary'), ['10.0.0.0/8 192.0.2.1/32 ::/0', false]);
  assert.deepEqual(served('all'), ['0.0.0.0/0 ::/0', false]);
});

test('a feature gate is either honoured or listed as ignored', () => {
  const { config, ignored } = resolve(['--feature-gates=AllowServiceExternalIPs=false,New=true']);
  assert.deepEqual([config.allowExternalIPs, ignored], [false, ['featureGates.New']]);
  assert.equal(resolve(['--feature-gates=AllBeta=false']).config.allowExternalIPs, true);
});

test('unknown and repeated keys only warn', () => {
  const { config, warnings } = resolve(
    [],
    'Mode: x\nmode: ipvs\nmode: nftables\nconntrack: {foo: 1}',
  );
  assert.equal(config.mode, 'nftables');
  assert.deepEqual(warnings, [
    'c.yaml: line 5: duplicated mapping key; the last one counts',
    'c.yaml: unknown field Mode. Did you mean mode?',
    'c.yaml: unknown field conntrack.foo',
  ]);
});

for (const [fields, message] of [
  ['mode: userspace', /^c.yaml: mode: "userspace" is not valid: expected one of iptables, ipvs/],
  ['oomScoreAdj: "5"', /oomScoreAdj: "5" is not valid: expected a whole number/],
  ['ipvs: {tcpTimeout: 1d}', /ipvs.tcpTimeout: "1d" is not valid: expected a duration/],
  [
    'clusterCIDR: 10.0.0.0/8,11.0.0.0/8',
    /clusterCIDR: .* expected one CIDR, or an IPv4 and an IPv6/,
  ],
  ['nodePortAddresses: [first, 10.0.0.0/8]', /nodePortAddresses: .* primary, localhost or all/],
  ['conntrack: 5', /conntrack: 5 is not valid: expected a section/],
  ['mode: &a [*a]', /c.yaml: .*circular/],
  ['mode: [', /c.yaml: line \d: /],
  [
    'detectLocalMode: BridgeInterface',
    /needs --pod-bridge-interface, or detectLocal.bridgeInterface/,
  ],
] as const) {
  test(`refuses ${fields}`, () =>
    assert.throws(() => resolve([], fields), { name: 'HoldfastError', message }));
}

test('refuses a file of another kind', () => {
  assert.throws(() => parseConfigFile('c', '# nothing\n'), /holds no KubeProxyConfiguration/);
  assert.throws(() => parseConfigFile('c', 'kind: ConfigMap'), /is a ConfigMap: pass the file/);
  assert.throws(
    () => parseConfigFile('c', HEADER.replace('alpha1', '')),
    /apiVersion: .* is not valid/,
  );
});

test('a file reads the same however it was saved', async () => {
  const clean = `${HEADER}clusterCIDR: 10.0.0.0/8\nbindAddressHardFail: true\n`;
  const utf16 = Buffer.from(`\ufeff${clean}`, 'utf16le');
  const saved = [
    clean.replaceAll('\n', '\r\n'),
    clean.replaceAll('\n', '\r'),
    `\ufeff${clean}`,
    utf16,
    Buffer.from(utf16).swap16(),
    `# comment\n---\n---\nkind: ClusterConfiguration\n---\n${clean.replace('true', 'yes')}---\n`,
  ];
  for (const content of saved) {
    writeFileSync(join(folder, 'saved'), content);
    assert.deepEqual(await readConfigFile(join(folder, 'saved')), parseConfigFile('c', clean));
  }
});

test('aliases that multiply are refused', () => {
  const levels = Array.from({ length: 40 }, (_, n) => `k${n + 1}: &k${n + 1} [*k${n}, *k${n}]`);
  assert.throws(() => resolve([], `k0: &k0 x\n${levels.join('\n')}`), /more than 50000 values/);
});

test('a missing or endless file is refused', async () => {
  await assert.rejects(readConfigFile(join(folder, 'none')), /cannot read --config .*ENOENT/);
  await assert.rejects(readConfigFile('/dev/zero'), /larger than the 1 MiB/);
});

test('flags written to a file give the same configuration', () => {
  const flags = fc.tuple(
    fc.constantFrom('iptables', 'ipvs', 'nftables').map((mode) => `--proxy-mode=${mode}`),
    fc.ipV6().map((ip) => `--bind-address=${ip}`),
    fc.ipV4().map((ip) => `--cluster-cidr=${ip}/16,fd00::/64`),
    fc
      .oneof(
        fc.constant('primary'),
        fc.ipV4().map((ip) => `${ip}/24`),
      )
      .map((list) => `--nodeport-addresses=${list}`),
    fc.boolean().map((on) => `--masquerade-all=${on}`),
    fc.boolean().map((on) => `--iptables-localhost-nodeports=${on}`),
    fc.boolean().map((on) => `--feature-gates=PreferSameTrafficDistribution=${on}`),
    fc.nat(1e6).map((s) => `--conntrack-tcp-timeout-established=${s}s`),
    fc.nat(1e6).map((ms) => `--iptables-sync-period=${ms + 1}ms`),
    fc
      .oneof(fc.constantFrom('0', 'no', '0s'), fc.stringMatching(/^[!-~]+$/))
      .map((name) => `--hostname-override=${name}`),
  );
  const roundTrip = fc.property(flags, (argv) => {
    const { options, config } = resolve(argv);
    const reread = mergeOptions({}, parseConfigFile('c', formatConfigFile(options)));
    assert.deepEqual(toAgentConfig(reread.options, HOST), config);
  });
  fc.assert(roundTrip, { seed });
});

test('any value in any field is taken, or refused by name', () => {
  const field = fc.constantFrom(...SETTING_ENTRIES.map(([, setting]) => setting.field));
  const named = fc.property(field, fc.jsonValue({ maxDepth: 2 }), (path, value) => {
    const fields = path.split('.').reduceRight((inner, key) => ({ [key]: inner }), value);
    try {
      resolve([], dump(fields));
    } catch (error) {
      assert.ok(error instanceof HoldfastError, String(error));
      assert.ok(error.message.includes(path) || error.message.includes('no name'), error.message);
    }
  });
  fc.assert(named, { seed, numRuns: 500 });
});

test(
  "an edit of the file is noticed, and a ConfigMap's swap is not",
  { timeout: 30_000 },
  async () => {
    const [edited, link] = [join(folder, 'edited'), join(folder, 'link')];
    for (const name of ['edited', 'old', 'new']) writeFileSync(join(folder, name), name);
    symlinkSync('old', link);
    const noticed = [];
    await watchConfigFile(link, () => noticed.push('swap'));
    await watchConfigFile(edited, () => noticed.push('edit'));

    symlinkSync('new', `${link}.next`);
    renameSync(`${link}.next`, link);
    rmSync(join(folder, 'old'));
    writeFileSync(edited, 'changed');
    while (noticed.length === 0) await setTimeout(50);
    assert.deepEqual(noticed, ['edit']);
  },
);
