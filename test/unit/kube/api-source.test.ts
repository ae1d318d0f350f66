import assert from 'node:assert/strict';
import { test } from 'node:test';
import { gzipSync } from 'node:zlib';
import { NODE_WAIT_MS } from '../../../src/kube/api/api-source.ts';
import { rawService, rawSlice, scratchFolder, until } from './fixtures.ts';
import { type Call, MockApi, mockWorld } from './mock-api.ts';

const isList = ({ resource, query }: Call) =>
  resource === 'services' && query.has('labelSelector') && !query.has('watch');
const answer = ({ response }: Call, code: number, body: object, headers = {}) =>
  response.writeHead(code, headers).end(JSON.stringify(body));

/** When in the cycle of checks a fault begins. */
const PHASES = [3000, 12_000, 21_000];

for (const [protocol, seconds] of [
  ['h2', 6],
  ['https', 30],
] as const) {
  test(`over ${protocol}, a change applies within ${seconds} s of a black hole`, async (t) => {
    const { api, pass, within, open } = await mockWorld(t, protocol);
    const { store, listed } = await open();
    await listed();
    for (const phase of PHASES) {
      await pass(phase);
      api.blackHole();
      api.add('services', rawService(`new-${phase}`));
      await within(1000 * seconds, () => store.services.get(`default/new-${phase}`));
    }
  });
}

for (const stalled of ['the whole connection', 'only the open watches']) {
  test(`a change applies within 30 s when a middlebox stalls ${stalled}`, async (t) => {
    const { api, pass, within, open } = await mockWorld(t);
    const { store, listed } = await open();
    await listed();
    for (const phase of PHASES) {
      await pass(phase);
      const stuck = new Set<unknown>(stalled === 'the whole connection' ? api.sessions : []);
      api.override = () => stuck.has(api.sessions.at(-1));
      api.watches.clear();
      api.add('services', rawService(`new-${phase}`));
      api.add('endpointslices', rawSlice(`new-${phase}`, []));
      await within(30_000, () => store.services.get(`default/new-${phase}`));
    }
  });
}

test('no failure of a side request ends a watch', async (t) => {
  const failures = [
    (): unknown => true,
    ...[401, 403, 429, 503].map((code) => (call: Call) => answer(call, code, {})),
  ];
  for (const failure of failures) {
    const { api, pass, within, open } = await mockWorld(t);
    const { source, names, listed } = await open();
    await listed();
    await pass(3000);
    const [watches, calls] = [[...api.watches], api.calls.length];
    api.override = failure;
    await pass(90_000);
    assert.ok(api.calls.length - calls <= 5, `${api.calls.length - calls} requests`);
    assert.deepEqual([watches.length, watches.every((watch) => api.watches.has(watch))], [3, true]);
    assert.deepEqual([source.status().stale, source.status().reachable], [true, false]);
    api.add('services', rawService('b'));
    await within(200, () => names().includes('b'));
    await source.stop();
  }
});

test('with AllowServiceExternalIPs off, external IPs reach the store neither from the API nor from a snapshot', async (t) => {
  const { api, open } = await mockWorld(t);
  api.add('services', rawService('b', { externalIPs: ['192.0.2.1'] }));
  const stateDir = scratchFolder();
  const allowed = await open({ stateDir });
  const denied = await open({ allowExternalIPs: false });
  await allowed.listed();
  await denied.listed();
  await allowed.source.stop();
  api.override = (call) => answer(call, 503, {});
  const restored = await open({ stateDir, allowExternalIPs: false });
  await until(() => restored.store.completeness === 'snapshot');
  assert.deepEqual(
    [allowed, denied, restored].map(({ store }) => store.services.get('default/b')?.externalIPs),
    [['192.0.2.1'], [], []],
  );
});

test('watches that open but stay mute make the data stale, and each turn is logged once', async (t) => {
  const { api, pass, within, open } = await mockWorld(t);
  const { source, logged, metric, listed } = await open();
  await listed();
  await pass(20_000);
  assert.ok((await metric('holdfast_data_age_seconds')) <= 24);

  api.override = ({ query, response }) => query.has('watch') && response.writeHead(200);
  await pass(60_000);
  assert.ok((await metric('holdfast_data_age_seconds')) >= 60);
  assert.deepEqual([source.status().stale, source.status().reachable], [true, false]);
  assert.match(source.status().lastError!, /answers do not come through/);

  api.override = () => false;
  await within(60_000, () => logged(/current again/).length);
  await pass(5000);
  assert.deepEqual(
    [/Data is stale/, /current again/, /Cannot follow/].map((line) => logged(line).length),
    [1, 1, 1],
  );
});

test('an idle agent keeps one connection, stays current, and makes under 6 requests a minute', async (t) => {
  const { api, pass, open } = await mockWorld(t);
  const { logged, metric, listed } = await open();
  await listed();
  await pass(5000);
  const atStart = api.calls.length;
  await pass(25 * 60_000, 500);
  assert.ok(api.calls.length - atStart <= 25 * 6, String(api.calls.length - atStart));
  assert.deepEqual([api.sessions.length, logged(/Cannot follow|audit|stale/)], [1, []]);
  assert.equal(await metric('holdfast_api_lists_total'), 3);
  assert.ok((await metric('holdfast_api_audits_total')) >= 3);
});

test('a list or a watch is never cut off while its data keeps coming', async (t) => {
  const { api, clock, pass, open } = await mockWorld(t);
  const trickle = ({ query, response }: Call, seconds: number) => {
    if (seconds === 0)
      return void response.end(
        query.has('watch') ? '' : '{"metadata":{"resourceVersion":"1"},"items":[]}',
      );
    response.write('\n');
    clock.after(1000, () => trickle({ query, response } as Call, seconds - 1));
  };
  api.override = (call) => call.resource === 'endpointslices' && (trickle(call, 70), true);
  const { store, logged } = await open();
  await pass(65_000);
  assert.equal(store.completeness, 'partial');
  await pass(80_000);
  assert.deepEqual([store.completeness, logged(/Cannot follow/)], ['complete', []]);
});

test('GOAWAY moves the watches to a new connection without a list', async (t) => {
  const { api, pass, within, open } = await mockWorld(t);
  const { names, metric, listed } = await open();
  await listed();
  await pass(500);
  api.sessions[0]!.goaway();
  await within(3000, () => api.sessions.length === 2 && api.sessions[0]!.destroyed);
  api.add('services', rawService('b'));
  await within(2000, () => names().includes('b'));
  assert.equal(await metric('holdfast_api_lists_total'), 3);
});

test('pages are followed past an empty one, and an expired token starts the list over', async (t) => {
  const { api, within, open } = await mockWorld(t);
  const page = (token: string, ...items: object[]) => ({
    metadata: { resourceVersion: '1', continue: token },
    items,
  });
  const script: [number, object][] = [
    [410, {}],
    [200, page('one', rawService('gone'))],
    [200, page('two')],
    [410, { metadata: { continue: 'inconsistent' } }],
    [200, page('three', rawService('a'))],
    [200, page('', rawService('b'))],
  ];
  api.override = (call) => isList(call) && answer(call, ...script.shift()!);
  const { store, names } = await open();
  store.on('service', (key) => assert.notEqual(key, 'default/gone'));
  await within(10_000, () => store.completeness === 'complete');
  assert.deepEqual(names(), ['a', 'b']);
  assert.deepEqual(
    api.calls
      .filter(isList)
      .map(({ query }) =>
        ['resourceVersion', 'limit', 'continue'].map((name) => query.get(name)).join(),
      ),
    ['0,,', ',2500,', ',2500,one', ',2500,two', ',,', ',2500,three'],
  );
});

test('an answer that is not a whole list deletes nothing', async (t) => {
  const { api, within, open } = await mockWorld(t);
  const { source, names, listed } = await open();
  await listed();
  const bodies = [
    '{}',
    '<html>Sign in</html>',
    '',
    '{"metadata":{"resourceVersion":"9"},"items":[',
    'null',
  ];
  api.override = (call) => {
    if (call.resource === 'services' && call.query.has('watch') && bodies.length > 0)
      return answer(call, 410, {});
    return isList(call) && bodies.length > 0 && call.response.end(bodies.shift()!);
  };
  for (const watch of api.watches) watch.response.end();
  await within(120_000, () => (assert.deepEqual(names(), ['a']), bodies.length === 0));
  await within(65_000, () => source.status().reachable);
  assert.deepEqual(names(), ['a']);
});

test('a gzipped list is read, and a damaged one is asked for again', async (t) => {
  const { api, pass, open } = await mockWorld(t);
  const whole = gzipSync(
    JSON.stringify({ metadata: { resourceVersion: '1' }, items: [rawService('z')] }),
  );
  const bodies = [whole.subarray(0, -1), whole];
  api.override = (call) =>
    isList(call) &&
    call.response.writeHead(200, { 'content-encoding': 'gzip' }).end(bodies.shift() ?? whole);
  const { names, logged } = await open();
  // Unpacking happens on another thread, which simulated time does not wait for.
  await until(() => logged(/unexpected end/).length);
  await until(() => pass(100).then(() => names().includes('z')));
});

test('Retry-After is obeyed, and requests are counted as client-go counts them', async (t) => {
  const { api, pass, open } = await mockWorld(t);
  api.override = (call) => isList(call) && answer(call, 429, {}, { 'retry-after': '3' });
  const { registry, listed } = await open();
  await pass(2900);
  assert.equal(api.calls.filter(isList).length, 1);
  api.override = () => false;
  await listed();
  const metrics = await registry.metrics();
  const host = `host="127.0.0.1:${api.port}"`;
  assert.ok(metrics.includes(`rest_client_requests_total{code="429",method="GET",${host}} 1\n`));
  assert.ok(
    metrics.includes(`rest_client_request_duration_seconds_bucket{le="60",verb="GET",${host}}`),
  );
});

test('a server that answers only 503 is left for the next one', async (t) => {
  const { api, clock, open } = await mockWorld(t);
  const sick = await new MockApi(clock).start(t);
  sick.override = (call) => answer(call, 503, {});
  const { source, listed } = await open({ masters: [sick.url, api.url] });
  await listed();
  assert.ok(sick.calls.length > 0);
  assert.equal(source.status().location, api.url);
});

test('a plain HTTP server under a path works', async (t) => {
  const { api, open } = await mockWorld(t, 'http');
  await (await open({ masters: [`${api.url}/clusters/one/`] })).listed();
  assert.ok(api.calls.every(({ request }) => request.url.startsWith('/clusters/one/api')));
});

test('Services wait for the Node, but not for ever', async (t) => {
  const { api, pass, open } = await mockWorld(t);
  api.override = (call) => call.resource === 'nodes' && answer(call, 403, { message: 'no nodes' });
  const { store, source, listed } = await open();
  await pass(NODE_WAIT_MS - 1000);
  assert.equal(store.completeness, 'partial');
  await listed();
  assert.match(source.status().lastError!, /403: no nodes/);
});

test('a large cluster is asked less often', async (t) => {
  const { api, pass, open } = await mockWorld(t);
  const metadata = { resourceVersion: '1', remainingItemCount: 5000 };
  api.override = (call) =>
    call.query.get('limit') === '1' && answer(call, 200, { metadata, items: [] });
  const { logged } = await open();
  await pass(300_000, 500);
  assert.ok(api.calls.filter(({ resource }) => resource === 'endpointslices').length <= 8);
  assert.deepEqual(logged(/stale|Cannot follow/), []);
});

test('an agent that knows only the ClusterIP says so, and reaches the API through its snapshot', async (t) => {
  const { api, within, open } = await mockWorld(t);
  api.add('services', rawService('kubernetes', { clusterIP: '127.0.0.2' }));
  api.add('endpointslices', rawSlice('kubernetes', ['127.0.0.1'], { ports: [{ port: api.port }] }));
  const stateDir = scratchFolder();
  const before = await open({ stateDir });
  await before.listed();
  await before.source.stop();

  // Nothing listens at this address, as after a reboot.
  const after = await open({ stateDir, masters: [`https://127.0.0.2:${api.port}`] });
  await until(() => after.store.completeness === 'snapshot');
  await within(5000, () => after.store.completeness === 'complete');
  assert.equal(after.logged(/ClusterIP works only once .* --master/).length, 1);
});
