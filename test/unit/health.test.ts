import assert from 'node:assert/strict';
import { randomInt } from 'node:crypto';
import { once } from 'node:events';
import { createServer, get } from 'node:http';
import { text } from 'node:stream/consumers';
import { test } from 'node:test';
import { setTimeout as sleep } from 'node:timers/promises';
import { Registry } from 'prom-client';
import { mergeOptions, toAgentConfig } from '../../src/config/resolve.ts';
import { Health } from '../../src/health/health.ts';
import { log } from '../../src/log.ts';
import { ClusterStore } from '../../src/kube/store.ts';

log.level = 'silent';
const [HEALTH, METRICS, NODE_PORT] = [21256, 21249, 21999];
const PORT = { name: '', protocol: 'TCP', port: 80, nodePort: 0 };
const MINUTE = 60_000;

/** Health on a loopback address of its own, with a clock that the test moves. */
function setUp(t, overrides = {}) {
  t.mock.timers.enable({ apis: ['Date'], now: 1e12 });
  const address = `127.${randomInt(1, 255)}.${randomInt(255)}.${randomInt(1, 255)}`;
  const config = {
    ...toAgentConfig(mergeOptions({}, undefined).options, { hostname: 'a' }),
    healthzAddress: { address, port: HEALTH },
    metricsAddress: { address, port: METRICS },
    nodePortAddresses: ['primary'],
    ...overrides,
  };
  const store = new ClusterStore();
  const status = { kind: 'api', location: 'https://api', ageMs: 0, stale: false, reachable: true };
  const [events, faults] = [[], []];
  const source = { status: () => status, report: ({ reason }) => events.push(reason) };
  const health = new Health({
    config,
    store,
    source,
    registry: new Registry(),
    datapathFaults: () => faults,
  });
  t.after(() => health.close());
  store.node = { name: 'a', eligible: true, primaryIPs: [address] };
  store.completeness = 'complete';

  const fetch = async (port, path = '/') => {
    const [response] = await once(get({ host: address, port, path, agent: false }), 'response');
    return { status: response.statusCode, headers: response.headers, body: await text(response) };
  };
  const codes = () =>
    Promise.all(
      ['/healthz', '/livez', '/readyz'].map(async (path) => (await fetch(HEALTH, path)).status),
    );
  const sync = () => health.syncStarted('partial')();
  const metric = async (series) => {
    const lines = (await fetch(METRICS, '/metrics')).body.split('\n');
    return Number(lines.find((line) => line.startsWith(`kubeproxy_${series} `))?.split(' ')[1]);
  };
  return { address, health, store, status, events, faults, fetch, codes, sync, metric };
}

const service = (fields = {}) => ({
  key: 'ns/web',
  clusterIPs: ['10.96.0.5'],
  ports: [PORT],
  ...fields,
});
const slice = (endpoints, fields = {}) => ({
  key: 'ns/web-1',
  serviceKey: 'ns/web',
  family: 'IPv4',
  ports: [PORT],
  endpoints,
  ...fields,
});

async function until(condition) {
  for (let tries = 0; !(await condition().catch(() => false)); tries++) {
    assert.ok(tries < 600, `never true: ${condition}`);
    await sleep(50);
  }
}

test('is healthy from the start, and ready once synced and verified', async (t) => {
  const { health, codes, sync, faults, fetch } = setUp(t);
  await health.listen();
  assert.deepEqual(await codes(), [200, 200, 503]);
  sync();
  assert.deepEqual(await codes(), [200, 200, 200]);
  faults.push('eth0 has no program');
  assert.deepEqual(await codes(), [200, 200, 503]);
  assert.match((await fetch(HEALTH, '/readyz?verbose')).body, /eth0 has no program/);
});

test('an API outage fails only /readyz, which gives the age and the cause', async (t) => {
  const { health, codes, sync, status, fetch } = setUp(t);
  await health.listen();
  sync();
  Object.assign(status, { stale: true, reachable: false, ageMs: 90_000, lastError: 'refused' });
  await codes();
  t.mock.timers.tick(10 * MINUTE);
  assert.deepEqual(await codes(), [200, 200, 503]);
  assert.deepEqual(JSON.parse((await fetch(HEALTH, '/readyz')).body), {
    ready: false,
    dataAgeSeconds: 90,
    problems: ['the data from https://api is 90 s old: refused'],
  });

  status.reachable = true;
  assert.deepEqual(await codes(), [200, 200, 503], 'it gets time to catch up');
  t.mock.timers.tick(MINUTE);
  assert.deepEqual(await codes(), [200, 503, 503], 'it has not, so a restart may help');
});

test('a change that stays unapplied for two sync periods fails all three', async (t) => {
  const { health, store, codes, sync, metric } = setUp(t);
  await health.listen();
  sync();
  store.services.put(service());
  t.mock.timers.tick(MINUTE - 1);
  health.syncStarted('partial');
  assert.deepEqual(await codes(), [200, 200, 200]);
  t.mock.timers.tick(1);
  assert.deepEqual(await codes(), [503, 503, 503]);
  assert.equal(await metric('sync_proxy_rules_service_changes_pending'), 1);
  sync();
  assert.deepEqual(await codes(), [200, 200, 200]);
  assert.equal(await metric('sync_proxy_rules_service_changes_pending'), 0);
  assert.equal(await metric('proxy_healthz_total{code="503"}'), 1);
});

test('a change that arrives during a sync is not counted as applied by it', async (t) => {
  const { health, store, codes } = setUp(t);
  await health.listen();
  const finished = health.syncStarted('full');
  store.services.put(service());
  finished();
  t.mock.timers.tick(MINUTE);
  assert.deepEqual(await codes(), [503, 503, 503]);
});

test('waiting for the first lists is not being stuck', async (t) => {
  const { health, store, codes } = setUp(t);
  await health.listen();
  store.completeness = 'partial';
  store.services.put(service());
  t.mock.timers.tick(10 * MINUTE);
  assert.deepEqual(await codes(), [200, 200, 503]);
  store.completeness = 'complete';
  assert.deepEqual(await codes(), [200, 200, 503]);
});

test('programming latency is timed once a change, from the trigger time', async (t) => {
  const { health, store, sync, metric } = setUp(t);
  await health.listen();
  store.slices.put(slice([], { key: 'ns/web-old', triggeredAt: Date.now() - 1 }));
  store.slices.put(slice([], { triggeredAt: Date.now() }));
  t.mock.timers.tick(3000);
  sync();
  store.slices.put(slice([], { key: 'ns/web-untimed' }));
  sync();
  assert.equal(await metric('network_programming_duration_seconds_count{ip_family="IPv4"}'), 1);
  assert.equal(await metric('network_programming_duration_seconds_sum{ip_family="IPv4"}'), 3);
});

test('a health-check node port follows its Service and the local endpoints', async (t) => {
  const { health, store, sync, fetch, metric } = setUp(t);
  await health.listen();
  const dropping = () =>
    metric('sync_proxy_rules_no_local_endpoints_total{ip_family="IPv4",traffic_policy="external"}');
  const remote = { address: '10.0.1.1', ready: true, nodeName: 'b' };
  const local = { address: '10.0.0.1', ready: true, nodeName: 'a' };
  store.services.put(service({ healthCheckNodePort: NODE_PORT, externalPolicy: 'Local' }));
  store.slices.put(slice([remote]));
  sync();
  await until(async () => (await fetch(NODE_PORT)).status === 503);
  assert.equal(await dropping(), 1);

  store.slices.put(slice([remote, local, local]));
  const { status, headers } = await fetch(NODE_PORT);
  assert.deepEqual([status, headers['x-load-balancing-endpoint-weight']], [200, '1']);

  store.slices.put(slice([remote, { ...local, ready: false, serving: true, terminating: true }]));
  assert.equal((await fetch(NODE_PORT)).status, 503);
  assert.equal(await dropping(), 0);

  store.services.put(service({ key: 'ns/heir', healthCheckNodePort: NODE_PORT }));
  store.services.delete('ns/web');
  sync();
  await until(async () => (await fetch(NODE_PORT)).body.includes('heir'));
  store.services.delete('ns/heir');
  sync();
  await assert.rejects(fetch(NODE_PORT), { code: 'ECONNREFUSED' });
});

test('a port that is taken is reported once and waited for', async (t) => {
  const { address, health, events, fetch } = setUp(t);
  const holder = createServer().listen(HEALTH, address);
  await once(holder, 'listening');
  await health.listen();
  await sleep(1200);
  holder.close();
  await until(async () => (await fetch(HEALTH, '/healthz')).status === 200);
  assert.deepEqual(events, ['Starting', 'FailedToStartProxierHealthcheck']);
});

test('under --bind-address-hard-fail it is fatal', async (t) => {
  const { address, health } = setUp(t, { bindAddressHardFail: true });
  const holder = createServer().listen(METRICS, address);
  t.after(() => holder.close());
  await once(holder, 'listening');
  await assert.rejects(health.listen(), { code: 'conflict', message: /:21249: the port is taken/ });
});
