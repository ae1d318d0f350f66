import assert from 'node:assert/strict';
import { test } from 'node:test';
import fc from 'fast-check';
import { peakOf } from '../../../src/sync/plan/capacity.ts';
import { type Entry, TABLES } from '../../../src/sync/plan/entries.ts';
import { planWrites } from '../../../src/sync/plan/plan.ts';
import { type ProxiedPort, schedulesOf } from '../../../src/model/proxied-port.ts';
import type { Endpoint } from '../../../src/kube/objects.ts';
import { clusters, pods, portsOf, service, slice } from './fixtures.ts';
import { MemoryTables } from './memory-tables.ts';
import { assertBetween, assertHolds } from './table-checks.ts';

const states = clusters.map((cluster) => portsOf(cluster));

/** Plans as a new agent would, from nothing but what the tables hold. */
function plan(tables: MemoryTables, wanted: readonly ProxiedPort[]) {
  const cache = tables.cache();
  const changes = new Map<bigint, ProxiedPort | undefined>(
    [...cache.ids()].map((id) => [id, undefined]),
  );
  for (const port of wanted) changes.set(port.id, port);
  return planWrites(cache, changes);
}

const writes = (tables: MemoryTables, wanted: readonly ProxiedPort[]) =>
  plan(tables, wanted).flatMap(({ entries }) => entries);

function holding(ports: readonly ProxiedPort[], tables = new MemoryTables()) {
  for (const batch of plan(tables, ports)) tables.write(batch);
  return tables;
}

test('every prefix of a plan is a valid table', () => {
  fc.assert(
    fc.property(states, states, (before, after) => {
      const tables = holding(before);
      for (const write of writes(tables, after)) {
        tables.set(write);
        assertBetween(tables, [before, after]);
      }
      assertHolds(tables, after);
    }),
    { seed: 1, numRuns: 80 },
  );
});

test('a new agent resumes from every prefix, with no more writes than were left', () => {
  fc.assert(
    fc.property(states, states, (before, after) => {
      const tables = holding(before);
      for (const write of writes(tables, after)) {
        const left = writes(tables, after).length;
        tables.set(write);
        const resumed = holding(after, new MemoryTables(tables));
        assertHolds(resumed, after);
        assert.equal(resumed.log.length, left - 1);
      }
    }),
    { seed: 2, numRuns: 10 },
  );
});

test('every prefix stays valid when the cluster has changed again since the kill', () => {
  fc.assert(
    fc.property(states, states, states, fc.nat(), (first, second, third, kill) => {
      const tables = holding(first);
      const interrupted = writes(tables, second);
      for (const write of interrupted.slice(0, kill % (interrupted.length + 1))) tables.set(write);
      for (const write of writes(tables, third)) {
        tables.set(write);
        assertBetween(tables, [first, second, third]);
      }
      assertHolds(tables, third);
    }),
    { seed: 3, numRuns: 80 },
  );
});

test('deleted, damaged and swapped entries are repaired', () => {
  const harms = fc.array(
    fc.tuple(fc.nat(), fc.constantFrom('delete', 'damage', 'swap'), fc.nat()),
    { minLength: 1 },
  );
  fc.assert(
    fc.property(states, harms, (ports, harm) => {
      const tables = holding(ports);
      const entries = [...tables.entries.values()];
      fc.pre(entries.length > 0);
      for (const [nth, kind, other] of harm) {
        const victim = entries[nth % entries.length];
        const peers = entries.filter(({ table }) => table === victim.table);
        const values = {
          delete: undefined,
          damage: 'damaged',
          swap: peers[other % peers.length].value,
        };
        tables.set({ ...victim, value: values[kind] } as Entry);
      }
      assertHolds(holding(ports, tables), ports);
    }),
    { seed: 4, numRuns: 100 },
  );
});

test('adopting costs no write, whatever order the slots are in', () => {
  fc.assert(
    fc.property(clusters, (cluster) => {
      const slices = cluster.slices.map((each) => ({
        ...each,
        endpoints: each.endpoints.toSorted((a, b) => b.address.localeCompare(a.address)),
      }));
      assert.deepEqual(writes(holding(portsOf({ ...cluster, slices })), portsOf(cluster)), []);
    }),
    { seed: 5 },
  );
});

test('the cache and the predicted peak follow the tables', () => {
  fc.assert(
    fc.property(states, states, (before, after) => {
      const tables = holding(before);
      const cache = tables.cache();
      const batches = plan(tables, after);
      const predicted = peakOf(cache, batches);
      const peak = { ...cache.used };
      for (const write of batches.flatMap(({ entries }) => entries)) {
        tables.set(write);
        cache.set(write);
        peak[write.table] = Math.max(peak[write.table], tables.all(write.table).length);
      }
      assert.deepEqual(predicted, peak);
      for (const table of TABLES) assert.equal(cache.used[table], tables.all(table).length);
      assert.deepEqual(
        new Set(cache.ids()),
        new Set([...after, ...after.flatMap(schedulesOf)].map(({ id }) => id)),
      );
    }),
    { seed: 6 },
  );
});

test('one endpoint among 5,000 costs at most three writes', () => {
  const web = (endpoints: Endpoint[]) =>
    portsOf({ services: [service('web')], slices: [slice('web', endpoints)] });
  const all = pods(5000);
  const tables = holding(web(all));
  const tablesWritten = (endpoints: Endpoint[]) =>
    writes(tables, web(endpoints)).map(({ table }) => table);
  assert.deepEqual(tablesWritten(all.with(17, pods(1, 9000)[0])), ['backends']);
  assert.deepEqual(tablesWritten([...pods(1, 9000), ...all]), ['backends', 'ports']);
  assert.deepEqual(tablesWritten(all.slice(1)), ['backends', 'ports', 'backends']);
});

test('the writes of 1,000 Services share four batches', () => {
  const services = pods(1000).map(({ address }, n) => service(`s${n}`, { clusterIPs: [address] }));
  const slices = services.map((_, n) => slice(`s${n}`, pods(5)));
  assert.deepEqual(
    plan(new MemoryTables(), portsOf({ services, slices })).map(({ table, entries }) => [
      table,
      entries.length,
    ]),
    [
      ['names', 1000],
      ['backends', 5000],
      ['ports', 1000],
      ['services', 1000],
    ],
  );
});
