import assert from 'node:assert/strict';
import { test } from 'node:test';
import fc from 'fast-check';
import { dump } from 'js-yaml';
import { readWithoutStalling } from '../../../src/kube/manifests/read-aside.ts';
import { readManifest } from '../../../src/kube/manifests/read.ts';
import { rawService, rawSlice } from './fixtures.ts';

fc.configureGlobal({ seed: 1, numRuns: 300 });

const read = (text: string | Buffer) => readManifest(Buffer.from(text), 'node-a');
const objects = [rawService('web'), rawSlice('web', ['10.0.0.1', '10.0.0.2'])];
const yaml = objects.map((object) => dump(object)).join('---\n');
const list = { apiVersion: 'v1', kind: 'List', items: objects };
const typedList = ({ apiVersion, kind, ...item }: (typeof objects)[number]) =>
  JSON.stringify({ apiVersion, kind: `${kind}List`, items: [item] });

const forms = {
  'a kubectl list in YAML': dump(list),
  'a kubectl list in JSON': JSON.stringify(list, null, 4),
  'a JSON array': JSON.stringify(objects),
  'JSON objects in a row': objects.map((object) => JSON.stringify(object, null, 2)).join('\n'),
  'JSON objects between ---': objects.map((object) => JSON.stringify(object)).join('\n---\n'),
  "the API server's own lists": objects.map(typedList).join('\n'),
  'comments and empty documents': `# top\n---\n---\n# none\n--- # one\n${yaml}...\n---\n`,
  'a directive': `%YAML 1.1\n---\n${yaml}`,
  CRLF: yaml.replaceAll('\n', '\r\n'),
  'a byte order mark': `\ufeff${JSON.stringify(list)}`,
  'UTF-16': Buffer.from(`\ufeff${yaml}`, 'utf16le'),
  'big-endian UTF-16 without a mark': Buffer.from(yaml, 'utf16le').swap16(),
  'merge keys': yaml.replace('- port: 80\n', '- <<: {port: 80}\n'),
};

for (const [form, text] of Object.entries(forms)) {
  test(`${form} reads like plain YAML`, async () => {
    const manifest = await read(text);
    assert.deepEqual(manifest, await read(yaml));
    assert.equal(manifest.content.slices.get('default/web-1')?.endpoints.length, 2);
    assert.equal(manifest.content.services.size, 1);
  });
}

test('only this node’s Node counts, and other kinds are passed over', async () => {
  const node = (name: string) => ({ apiVersion: 'v1', kind: 'Node', metadata: { name } });
  const knative = { ...rawService('k'), apiVersion: 'serving.knative.dev/v1' };
  const { content, problems, otherKinds } = await read(
    JSON.stringify([node('node-a'), node('node-b'), knative]),
  );
  assert.equal(content.node?.name, 'node-a');
  assert.deepEqual([content.services.size, problems], [0, []]);
  assert.deepEqual([...otherKinds], ['serving.knative.dev/v1 Service']);
});

/** What to replace, with what, the text on the line to be named, and the complaint. */
const mistakes: [string, string, string, RegExp][] = [
  ['10.0.0.2', '10.0.0.256', '10.0.0.256', /^endpoints\[1\]\.addresses\[0\] must be an IP address/],
  [
    '8080',
    '"8080"',
    '"8080"',
    /^ports\[0\]\.port must be a whole number from 0 to 65535, but is "8080"/,
  ],
  ['IPv4', 'ipv4', 'ipv4', /^addressType must be IPv4 or IPv6/],
  ['clusterIP', 'clusterIp', 'spec', /^spec\.clusterIP is missing; .* nothing allocates/],
  ['web-1', 'Web_1', 'Web_1', /^metadata\.name must be .*lower-case/],
  ['service-name', 'service', 'labels', /service-name is missing/],
  ['10.96.0.10', '"10.96.0.10" x', '" x', /indentation|comma/],
];

for (const [good, bad, marker, complaint] of mistakes) {
  test(`${bad} in place of ${good} is reported with its line`, async () => {
    for (const clean of [yaml, dump(list), JSON.stringify(list, null, 2)]) {
      const text = clean.replace(bad.startsWith('"') ? new RegExp(`"?${good}"?`) : good, bad);
      const { problems } = await read(text);
      assert.equal(problems.length, 1);
      assert.match(problems[0]!.message, complaint);
      assert.equal(
        problems[0]!.line,
        text.split('\n').findIndex((line) => line.includes(marker)) + 1,
      );
    }
  });
}

test('what the API server would refuse or allocate is refused', async () => {
  const cases: [object, RegExp][] = [
    [rawService('a', { type: 'NodePort' }), /nodePort is missing/],
    [rawService('a', { ports: [{ port: 1 }, { port: 2 }] }), /ports\[1\]\.name must differ/],
    [rawService('a', { clusterIPs: ['10.96.0.11'] }), /clusterIPs\[0\] must equal spec.clusterIP/],
    [rawService('a', { clusterIP: 'None', clusterIPs: ['10.96.0.11'] }), /must equal/],
    [rawService('a', { clusterIPs: ['10.96.0.10', '10.96.0.11'] }), /other IP family/],
    [rawService('a', { ports: [{ port: 1, nodePort: 30001 }] }), /nodePort needs type NodePort/],
    [rawService('a', { healthCheckNodePort: 30001 }), /needs type LoadBalancer/],
    [rawService('a', { ports: [] }), /at least one port/],
    [{ ...rawService('a'), kind: 'Servce' }, /kind "Servce" does not exist in v1/],
    [{ ...rawSlice('a', []), apiVersion: 'v1' }, /apiVersion must be discovery\.k8s\.io\/v1/],
    [{ apiVersion: 'v1', kind: 'List', items: {} }, /items must be a list/],
    [{ metadata: {} }, /kind must be a name/],
  ];
  for (const [object, complaint] of cases) {
    assert.match((await read(dump(object))).problems[0]?.message ?? 'accepted', complaint);
  }
});

test('aliases work, up to a limit for the whole file', async () => {
  const slice =
    'apiVersion: discovery.k8s.io/v1, kind: EndpointSlice, addressType: IPv4, metadata: {name: s, labels: {kubernetes.io/service-name: s}}';
  const repeating = (times: number) =>
    `{${slice}, e: &e {addresses: [10.0.0.1]}, endpoints: [${'*e,'.repeat(times)}]}\n`;
  assert.equal(
    (await read(repeating(1000))).content.slices.get('default/s')?.endpoints.length,
    1000,
  );

  const nested = [...'bcdefghij'].map(
    (name, index) => `${name}: &${name} [${`*${'abcdefghi'[index]},`.repeat(10)}]`,
  );
  const cases: [string, RegExp, number][] = [
    [`a: &a [x]\n${nested.join('\n')}`, /aliases expand to more than 50000/, 6],
    [`a: &a ${'x'.repeat(30_000)}\n? [${'*a,'.repeat(9000)}]\n: b`, /aliases expand/, 2],
    [`${repeating(10_000)}---\n${repeating(10_000)}`, /aliases expand/, 3],
    ['kind: List\nitems: &a [{items: *a}]', /circular/, 2],
  ];
  for (const [text, complaint, line] of cases) {
    const [problem] = (await read(text)).problems;
    assert.match(problem?.message ?? 'accepted', complaint);
    assert.equal(problem?.line, line);
  }
});

test('a large document, which a child process parses, reads the same', async () => {
  const items = Array.from({ length: 300 }, (_, i) => [
    rawService(`s${i}`),
    rawSlice(`s${i}`, ['10.0.0.1']),
  ]).flat();
  const others = [
    rawService('bad', { ports: [] }),
    { apiVersion: 'v1', kind: 'Pod' },
    { apiVersion: 'v1', kind: 'Node', metadata: { name: 'node-a' } },
  ];
  const bytes = Buffer.from(dump({ ...list, items: [...items, ...others] }));
  assert.ok(bytes.length > 64 * 1024);
  const manifest = await readWithoutStalling(bytes, 'node-a');
  assert.deepEqual(manifest, await read(bytes));
  assert.deepEqual([manifest.content.slices.size, manifest.problems.length], [300, 1]);
});

test('any edit gives objects or problems on lines that exist, and never an exception', async () => {
  const junk = fc.string({ unit: fc.constantFrom(...'\n :-[]{}"\'&*!#?|\t\0é,%a'), maxLength: 4 });
  await fc.assert(
    fc.asyncProperty(
      fc.constantFrom(yaml, JSON.stringify(list, null, 1)),
      fc.nat(600),
      fc.nat(30),
      junk,
      async (clean, at, cut, insert) => {
        const text = clean.slice(0, at) + insert + clean.slice(at + cut);
        for (const { line } of (await read(text)).problems) {
          assert.ok(line >= 1 && line <= text.split('\n').length + 1);
        }
      },
    ),
    { numRuns: 2000 },
  );
});
