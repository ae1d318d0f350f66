// What the reconciler does with schedules, beyond what the properties in ../core show.
import assert from 'node:assert/strict';
import { test } from 'node:test';
import { audit } from '../../../src/sync/audit.ts';
import { planWrites } from '../../../src/sync/plan/plan.ts';
import { MAX_SCHEDULED_BACKENDS } from '../../../src/model/schedule.ts';
import type { Endpoint, Service } from '../../../src/kube/objects.ts';
import { type Cluster, HERE, pods, portsOf, service, slice } from '../sync/fixtures.ts';
import { startAgent } from '../sync/memory-agent.ts';
import { MemoryTables } from '../sync/memory-tables.ts';
import { assertHolds } from '../sync/table-checks.ts';

const PAGES = 18;
const NOTHING: Cluster = { services: [], slices: [] };

function web(endpoints: Endpoint[], portCount = 2, rest: Partial<Service> = {}): Cluster {
  const ports = Array.from({ length: portCount }, (_, n) => ({
    name: `p${n}`,
    protocol: 'TCP' as const,
    port: 1000 + n,
    nodePort: 0,
  }));
  return {
    services: [service('web', { algorithm: 'maglev', ports, ...rest })],
    slices: [slice('web', endpoints, { ports })],
  };
}

test('400 ports share one table, and rolling four pods writes one more', async () => {
  const { tables, serve } = await startAgent();
  await serve(web(pods(4), 400));
  assert.deepEqual([tables.all('schedules').length, tables.all('backends').length], [PAGES, 4]);

  tables.log.length = 0;
  await serve(web(pods(4, 100), 400));
  const written = (table: string) => tables.log.filter((e) => e.table === table && e.value).length;
  assert.deepEqual(['schedules', 'backends', 'ports'].map(written), [PAGES, 4, 400]);
  assertHolds(tables, portsOf(web(pods(4, 100), 400)));
});

test('Services with the same endpoints do not share', () => {
  const [one, other] = portsOf({
    services: ['a', 'b'].map((name) => service(name, { algorithm: 'maglev' })),
    slices: ['a', 'b'].map((name) => slice(name, pods(3))),
  });
  assert.notEqual(one.schedules!.Cluster!.id, other.schedules!.Cluster!.id);
});

test('an annotation beats the node’s setting', () => {
  const here = { ...HERE, algorithm: 'round-robin' as const, skipDeadBackends: true };
  const chosen = (rest: Partial<Service>) => {
    const [port] = portsOf({ services: [service('web', rest)], slices: [] }, here);
    return [port.algorithm, port.skipDeadBackends];
  };
  assert.deepEqual(chosen({}), ['round-robin', true]);
  assert.deepEqual(chosen({ algorithm: 'random', skipDeadBackends: false }), ['random', false]);
});

test('a schedule stays while any record names it, and goes with the last', async () => {
  const { tables, serve } = await startAgent();
  await serve(web(pods(3)));
  const [first, second] = portsOf(web(pods(3)));
  const remove = (id: bigint) => {
    for (const batch of planWrites(tables.cache(), new Map([[id, undefined]]))) tables.write(batch);
  };
  remove(first.schedules!.Cluster!.id);
  remove(first.id);
  assertHolds(tables, [second]);
  remove(second.id);
  assertHolds(tables, []);
});

test('a schedule that a failed plan or a killed agent left behind is removed', async () => {
  const { tables, serve } = await startAgent();
  tables.refuses = (entry) => entry.table === 'ports';
  await serve(web(pods(3)));
  assert.equal(tables.all('schedules').length, PAGES);

  const successor = await startAgent(new MemoryTables(tables));
  await successor.serve(NOTHING);
  assertHolds(successor.tables, []);
  await serve(NOTHING);
  assertHolds(tables, []);
});

test('pages and slots that were deleted, altered or added are repaired', async () => {
  const { tables, cache, reconciler, serve, settled } = await startAgent();
  await serve(web(pods(3)));
  const [first, second] = tables.all('schedules');
  const [slot, otherSlot] = tables.all('backends');
  tables.set({ ...first, value: undefined });
  tables.set({ ...second, value: first.value });
  tables.set({ ...first, page: 99 });
  tables.set({ ...first, id: 7n });
  tables.set({ ...slot, value: otherSlot.value });
  const ids = [];
  for await (const drifts of audit(tables, cache)) ids.push(...drifts.flatMap((each) => each.ids));
  for (const id of ids) reconciler.enqueue(id);
  await settled();
  assertHolds(tables, portsOf(web(pods(3))));
});

test('a shared schedule counts once against the limit, also after a restart', async () => {
  const first = await startAgent(undefined, { limit: 20 });
  await first.serve(web(pods(15), 10));
  const { tables, events, serve } = await startAgent(new MemoryTables(first.tables), { limit: 20 });
  await serve(web(pods(15, 100), 10));
  assert.deepEqual([first.events, events], [[], []]);

  await serve(web(pods(50, 200), 10));
  assertHolds(tables, portsOf(web(pods(15, 200), 10)));
  assert.match(events[0].note, /the backends table would pass its limit/);
});

test('a Service whose table does not fit keeps a plain set', async () => {
  const { tables, events, serve } = await startAgent(undefined, { limit: PAGES - 1 });
  await serve(web(pods(3), 1, { algorithm: 'random' }));
  await serve(web(pods(3, 100), 1));
  assertHolds(tables, portsOf(web(pods(3, 100), 1, { algorithm: 'random' })));
  assert.match(events[0].note, /the schedules table would pass its limit/);
});

test('a set with more endpoints than a table has places gets a warning', async () => {
  const { events, serve } = await startAgent(undefined, { limit: 1 << 20 });
  await serve(web(pods(MAX_SCHEDULED_BACKENDS + 1), 1));
  assert.deepEqual(
    events.map(({ reason }) => reason),
    ['EndpointsLeftOut'],
  );
});
