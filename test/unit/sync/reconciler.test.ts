import assert from 'node:assert/strict';
import { test } from 'node:test';
import { setImmediate as nextTurn } from 'node:timers/promises';
import { setFlagsFromString } from 'node:v8';
import { runInNewContext } from 'node:vm';
import fc from 'fast-check';
import { audit, type Drift } from '../../../src/sync/audit.ts';
import { guardSnapshot } from '../../../src/sync/snapshot-guard.ts';
import type { Endpoint } from '../../../src/kube/objects.ts';
import { type Cluster, clusters, pods, portsOf, service, slice } from './fixtures.ts';
import { startAgent } from './memory-agent.ts';
import { MemoryTables } from './memory-tables.ts';
import { assertBetween, assertHolds } from './table-checks.ts';

function clusterOf(sizes: Record<string, readonly Endpoint[]>): Cluster {
  const names = Object.keys(sizes);
  return {
    services: names.map((name) => service(name, { clusterIPs: [`10.96.0.${name.charCodeAt(0)}`] })),
    slices: names.map((name) => slice(name, sizes[name])),
  };
}

async function turns(count: number) {
  for (let turn = 0; turn < count; turn++) await nextTurn();
}

test('follows any series of changes and restarts, validly at every write', async () => {
  const steps = fc.array(fc.record({ cluster: clusters, restart: fc.boolean() }), {
    minLength: 2,
    maxLength: 4,
  });
  await fc.assert(
    fc.asyncProperty(steps, async (all) => {
      let agent = await startAgent();
      let before = portsOf(clusterOf({}));
      for (const { cluster, restart } of all) {
        if (restart) agent = await startAgent(agent.tables);
        const replay = new MemoryTables(agent.tables);
        const after = portsOf(cluster);
        await agent.serve(cluster);
        for (const write of agent.tables.log.splice(0)) {
          replay.set(write);
          assertBetween(replay, [before, after]);
        }
        assertHolds(agent.tables, after);
        before = after;
      }
    }),
    { seed: 1, numRuns: 25 },
  );
});

test('touches nothing until the lists are complete', async () => {
  const first = await startAgent();
  await first.serve(clusterOf({ a: pods(2), b: pods(2) }));
  const { tables, store, load, serve } = await startAgent(new MemoryTables(first.tables));
  const cluster = clusterOf({ a: pods(1), c: pods(1) });
  load(cluster);
  await turns(10);
  store.completeness = 'snapshot';
  await turns(10);
  assert.deepEqual(tables.log, []);
  await serve(cluster);
  assertHolds(tables, portsOf(cluster));
});

test('fills an empty datapath from a snapshot', async () => {
  const { tables, store, desired, load, settled } = await startAgent();
  guardSnapshot(desired, async () => undefined);
  const cluster = clusterOf({ a: pods(2) });
  load(cluster);
  store.completeness = 'snapshot';
  await settled();
  assertHolds(tables, portsOf(cluster));
});

test('a snapshot yields to a kube-proxy, whichever comes first, and real lists do not', async () => {
  const cluster = clusterOf({ a: pods(2) });
  for (const pollsWithout of [0, 1]) {
    const { tables, store, desired, load, settled, serve } = await startAgent();
    let polls = 0;
    guardSnapshot(desired, async () => (polls++ < pollsWithout ? undefined : 'it is process 7'));
    load(cluster);
    store.completeness = 'snapshot';
    if (pollsWithout > 0) {
      await settled();
      assertHolds(tables, portsOf(cluster));
      await settled();
    } else await turns(10);
    assert.equal(tables.entries.size, 0);
    await serve(cluster);
    assertHolds(tables, portsOf(cluster));
  }
});

test('warns the loser of a frontend once, and hands it over in one write', async () => {
  const { tables, events, reconciler, serve } = await startAgent();
  const rival = (name: string, createdAt: number) =>
    service(name, {
      createdAt,
      clusterIPs: [`10.96.0.${createdAt}`],
      externalIPs: ['203.0.113.1'],
    });
  const services = [rival('new', 2), rival('old', 1)];
  await serve({ services, slices: [] });
  await serve({ services, slices: [slice('new', pods(1))] });
  assert.deepEqual(events, [
    {
      type: 'Warning',
      reason: 'FrontendConflict',
      note: '203.0.113.1:80/TCP goes to default/old',
      service: 'default/new',
    },
  ]);

  tables.log.length = 0;
  await serve({ services: services.slice(0, 1), slices: [] });
  const shared = tables.log.filter(
    (entry) => entry.table === 'services' && entry.address === '203.0.113.1',
  );
  assert.deepEqual(
    shared.map(({ value }) => value !== undefined),
    [true],
  );
  assert.deepEqual(reconciler.warnings.of('default/new'), []);
});

test('names a Service that does not fit, serves the others, and takes it when room is made', async () => {
  const { tables, events, reconciler, serve, settled } = await startAgent(undefined, { limit: 20 });
  await serve(clusterOf({ a: pods(12), b: pods(12), c: pods(3) }));
  assertHolds(tables, portsOf(clusterOf({ a: pods(12), c: pods(3) })));
  assert.deepEqual(
    events.map(({ reason, service }) => [reason, service]),
    [['ServiceDoesNotFit', 'default/b']],
  );

  const smaller = clusterOf({ b: pods(12), c: pods(3) });
  await serve(smaller);
  while (reconciler.warnings.size > 0) await settled();
  assertHolds(tables, portsOf(smaller));
});

test('a Service that may not grow still leaves its dead endpoints', async () => {
  const { tables, serve } = await startAgent(undefined, { limit: 20 });
  await serve(clusterOf({ a: pods(10) }));
  await serve(clusterOf({ a: pods(50, 100) }));
  assertHolds(tables, portsOf(clusterOf({ a: pods(10, 100) })));
});

test('a restart at the limit refuses nothing and writes nothing', async () => {
  const cluster = clusterOf({ a: pods(10), b: pods(10) });
  const first = await startAgent(undefined, { limit: 20 });
  await first.serve(cluster);
  const { tables, events, serve } = await startAgent(new MemoryTables(first.tables), { limit: 20 });
  await serve(cluster);
  assert.deepEqual([tables.log, events], [[], []]);
});

test('grows a table first; if it cannot, other changes and deletes go on', async () => {
  const { tables, events, serve, settled } = await startAgent();
  tables.sizes.backends = 4;
  await serve(clusterOf({ a: pods(5), b: pods(5) }));
  assert.equal(tables.sizes.backends, 10);

  tables.canGrow = false;
  const cluster = clusterOf({ c: pods(50), b: pods(4) });
  await serve(cluster);
  assertHolds(tables, portsOf(clusterOf({ b: pods(4) })));
  assert.deepEqual(
    events.map(({ service, note }) => [service, note]),
    [['default/c', 'out of memory']],
  );

  tables.canGrow = true;
  await settled();
  assertHolds(tables, portsOf(cluster));
});

test('a write that fails half way leaks nothing', async () => {
  const { tables, serve } = await startAgent();
  tables.refuses = (entry) => entry.table === 'backends' && entry.index === 2;
  await serve(clusterOf({ a: pods(5), b: pods(2) }));
  const rest = clusterOf({ b: pods(2) });
  await serve(rest);
  assertHolds(tables, portsOf(rest));
});

test('a change does not wait for the end of a long first sync', async () => {
  const { store, reconciler, serve } = await startAgent(undefined, { limit: 1 << 20 });
  const services = pods(5000).map(({ address }, n) => service(`s${n}`, { clusterIPs: [address] }));
  const order: string[] = [];
  reconciler.on('programmed', (key) => order.push(key));
  reconciler.once('programmed', () => store.services.put(service('late')));
  await serve({ services, slices: [] });
  assert.ok(order.indexOf('default/late') < order.indexOf('default/s4999'));
});

test('an audit finds what was deleted, altered and added, and nothing else', async () => {
  const { tables, cache, reconciler, serve, settled } = await startAgent();
  const cluster = clusterOf({ a: pods(3), b: pods(3) });
  await serve(cluster);
  const pass = async () => {
    const drifts: Drift[] = [];
    for await (const step of audit(tables, cache)) drifts.push(...step);
    return drifts;
  };
  assert.deepEqual(await pass(), []);

  const [first, second] = tables.all('services');
  const [slot] = tables.all('backends');
  tables.set({ ...first, value: 'damaged' });
  tables.set({ ...second, value: undefined });
  tables.set({ ...slot, id: 7n });
  const drifts = await pass();
  assert.deepEqual(
    drifts.map(({ kind, table }) => `${kind} ${table}`),
    ['added backends', 'altered services', 'deleted services'],
  );

  for (const id of drifts.flatMap(({ ids }) => ids)) reconciler.enqueue(id);
  await settled();
  assertHolds(tables, portsOf(cluster));
});

test('Services that have come and gone leave nothing in memory', async () => {
  setFlagsFromString('--expose-gc');
  const collectGarbage = runInNewContext('gc');
  const { tables, serve } = await startAgent(undefined, { limit: 1 << 20 });
  const heapAfter = async (rounds: readonly number[]) => {
    for (const round of rounds) {
      const services = pods(2000, 2000 * round).map(({ address }) =>
        service(address, { clusterIPs: [address] }),
      );
      await serve({ services, slices: [] });
    }
    await serve({ services: [], slices: [] });
    tables.log.length = 0;
    collectGarbage();
    return process.memoryUsage().heapUsed;
  };
  const warm = await heapAfter([1, 2]);
  const growth = (await heapAfter([3, 4, 5, 6, 7, 8, 9, 10])) - warm;
  assert.ok(growth / 16_000 < 32, `${growth} bytes stayed behind`);
});
