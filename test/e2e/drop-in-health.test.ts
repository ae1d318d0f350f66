// One node runs the real kube-proxy and the other Holdfast. Probes and dashboards cannot tell which.
import assert from 'node:assert/strict';
import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import { test } from 'node:test';
import { load } from 'js-yaml';
import { eventually, Lab, PROJECT_ROOT } from '../lab/index.ts';

const lab = await Lab.start({ proxy: 'none' });
const [theirs, ours] = lab.nodes;
const backends = await Promise.all(lab.nodes.map((node) => lab.addPod(`pod-${node.name}`, node)));
await Promise.all([
  theirs.useProxy('iptables'),
  ours.useProxy('holdfast', ['--per-service-metrics']),
]);
const web = await lab.expose('web', { backends, externalTrafficPolicy: 'Local' });

const HEADERS = ['content-type', 'x-content-type-options', 'x-load-balancing-endpoint-weight'];

async function answer(node, url) {
  const { status, headers, body } = await node.get(url);
  const times = /"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(\.\d+)?Z"/g;
  return {
    status,
    headers: HEADERS.map((name) => headers[name]),
    body: body.replace(times, 'TIME'),
  };
}

function assertAlike(url, status) {
  return eventually(async () => {
    const expected = await answer(theirs, url);
    assert.equal(expected.status, status, url);
    assert.deepEqual(await answer(ours, url), expected, url);
  });
}

/** Each metric's type, label names and bucket bounds. */
async function metricsOf(node) {
  const { body } = await node.get('http://127.0.0.1:10249/metrics');
  const shapes = new Map();
  let shape;
  for (const line of body.split('\n')) {
    const [, name, type] = /^# TYPE (\S+) (\S+)/.exec(line) ?? [];
    if (name) shapes.set(name, (shape = { type, labels: new Set(), buckets: new Set() }));
    for (const [, label, value] of line.startsWith('#') ? [] : line.matchAll(/(\w+)="([^"]*)"/g)) {
      if (label === 'le') shape.buckets.add(value);
      else shape.labels.add(label);
    }
  }
  return shapes;
}

test('the health and metrics listeners answer alike', async () => {
  for (const url of [
    '127.0.0.1:10256/healthz',
    '[::1]:10256/livez',
    '127.0.0.1:10249/healthz',
    '127.0.0.1:10249/proxyMode',
  ]) {
    await assertAlike(`http://${url}`, 200);
  }
  await assertAlike('http://127.0.0.1:10256/other', 404);
  await assertAlike('http://127.0.0.1:10249/livez', 404);
});

test("what /configz has is under kube-proxy's names", async () => {
  const [real, own] = await Promise.all(
    [theirs, ours].map(
      async (node) =>
        JSON.parse((await node.get('http://127.0.0.1:10249/configz')).body)[
          'kubeproxy.config.k8s.io'
        ],
    ),
  );
  for (const field of [
    'Mode',
    'BindAddress',
    'HealthzBindAddress',
    'DetectLocalMode',
    'DetectLocal',
    'NodePortAddresses',
    'SyncPeriod',
  ]) {
    assert.deepEqual(own[field], real[field], field);
  }
  assert.deepEqual(
    Object.keys(own).filter((field) => !(field in real)),
    [],
  );
});

test('health-check node ports answer alike', async () => {
  const url = `http://127.0.0.1:${web.healthCheckNodePort}/anything`;
  await assertAlike(url, 200);
  await assertAlike(url.replace('127.0.0.1', '[::1]'), 200);
  const conditions = { ready: false, serving: true, terminating: true };
  await web.update({ backends: backends.map((host) => ({ host, conditions })) });
  await assertAlike(url, 503);
});

test('a node that is being scaled away fails /healthz but not /livez', async () => {
  const taints = [{ key: 'ToBeDeletedByClusterAutoscaler', effect: 'NoSchedule' }];
  await Promise.all(lab.nodes.map((node) => node.register({ taints })));
  await assertAlike('http://127.0.0.1:10256/healthz', 503);
  await assertAlike('http://127.0.0.1:10256/livez', 200);
});

test("kube-proxy's metrics have the same names, types, labels and buckets", async () => {
  const annotations = {
    'endpoints.kubernetes.io/last-change-trigger-time': new Date().toISOString(),
  };
  await web.update({ backends });
  const [, slice] = web.objects();
  await lab.apply({ ...slice, endpoints: [], metadata: { ...slice.metadata, annotations } });
  await lab.synced();

  await eventually(async () => {
    const [real, own] = await Promise.all([metricsOf(theirs), metricsOf(ours)]);
    const shared =
      /^kubeproxy_|^rest_client_request(s_total|_duration_seconds)$|^process_(cpu_seconds_total|resident)/;
    const mechanism = /iptables|conntrack_reconciler/;
    const names = [...real.keys()].filter((name) => shared.test(name) && !mechanism.test(name));
    assert.ok(names.includes('kubeproxy_network_programming_duration_seconds'));
    for (const name of names)
      assert.deepEqual({ name, ...own.get(name) }, { name, ...real.get(name) });
  });
});

test('both announce themselves with the same Event', async () => {
  await eventually(async () => {
    const events = await lab.controlPlane.api.list('/apis/events.k8s.io/v1/events');
    const starts = events.filter(({ reason }) => reason === 'Starting');
    assert.deepEqual(
      starts.map(({ type, regarding }) => `${type} ${regarding.kind} ${regarding.name}`).sort(),
      ['Normal Node node1', 'Normal Node node2'],
    );
  });
});

test('every series and label that the alerts and the dashboard use is exported', async () => {
  const read = (path) => load(readFileSync(join(PROJECT_ROOT, 'deploy/monitoring', path), 'utf8'));
  const queries = [
    ...read('alerts.yaml').groups.flatMap(({ rules }) => rules),
    ...read('dashboard.json').panels.flatMap(({ targets = [] }) => targets),
  ].map(({ expr }) => expr);
  assert.ok(queries.length > 20);
  // A backend has series once it has had a connection. An earlier test emptied the IPv4 slice.
  assert.equal((await backends[1].probe(web.clusterIP('TCP', 'IPv6'))).verdict, 'answered');
  const { body } = await ours.get('http://127.0.0.1:10249/metrics');

  for (const query of queries) {
    const selectors = [
      ...query.matchAll(/\b((?:holdfast|kubeproxy|rest_client|process|nodejs)_\w+)(?:\{(.*?)\})?/g),
    ];
    assert.notEqual(selectors.length, 0, query);
    for (const [, name, matchers = ''] of selectors) {
      const series = body
        .split('\n')
        .filter((line) => new RegExp(`^${name}[{ ]`).test(line))
        .join('\n');
      assert.ok(series, `${name} is exported`);
      // Prometheus itself adds `instance` and `job`.
      const grouping = /by \((.*?)\)/.exec(query)?.[1].split(', ') ?? [];
      for (const label of grouping.filter((label) => !['instance', 'job'].includes(label))) {
        assert.ok(series.includes(`${label}="`), `${name} has the label ${label}`);
      }
      for (const [, label, values] of matchers.matchAll(/(\w+)=~?"([\w|-]+)"/g)) {
        for (const value of values.split('|'))
          assert.ok(series.includes(`${label}="${value}"`), `${name} has ${label}=${value}`);
      }
    }
  }
});

test('every metric in the manual is exported', async () => {
  const manual = readFileSync(join(PROJECT_ROOT, 'docs/metrics.md'), 'utf8');
  const documented = [...manual.matchAll(/^\| `([a-z]+_\w+)`/gm)].map(([, name]) => name);
  const exported = await metricsOf(ours);
  assert.ok(documented.length > 30);
  assert.deepEqual(
    documented.filter((name) => !exported.has(name)),
    ['holdfast_broken_manifests'],
  );
});
