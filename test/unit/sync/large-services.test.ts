import assert from 'node:assert/strict';
import { once } from 'node:events';
import { test } from 'node:test';
import { setTimeout as sleep } from 'node:timers/promises';
import fc from 'fast-check';
import { audit } from '../../../src/sync/audit.ts';
import type { EndpointSlice } from '../../../src/kube/objects.ts';
import { formatDestination, MAX_ADDRESSES } from '../../../src/model/frontends.ts';
import { type Cluster, endpoint, pods, portsOf, service, slice } from './fixtures.ts';
import { startAgent } from './memory-agent.ts';
import { MemoryTables } from './memory-tables.ts';
import { assertBetween, assertHolds } from './table-checks.ts';

const PORTS = [
  { name: '', protocol: 'TCP' as const, port: 80, nodePort: 0 },
  { name: 'dns', protocol: 'UDP' as const, port: 53, nodePort: 0 },
];
const SLICES = 7;

const mostly = <T>(usual: T, ...rare: T[]) =>
  fc.oneof(
    { arbitrary: fc.constant(usual), weight: 12 },
    { arbitrary: fc.constantFrom(...rare), weight: 1 },
  );

/** Most changes leave the other slices' endpoints where they are. Now and then one does not. */
function slicesNumbered(nth: number) {
  const endpoints = fc.record({
    subnet: fc.nat(40).map((n) => (n === 0 ? (nth + 1) % SLICES : nth)),
    host: fc.nat(4),
    nodeName: fc.constantFrom('here', 'there', 'there'),
    ready: fc.constantFrom(true, true, false),
    serving: fc.boolean(),
    terminating: fc.boolean(),
    zoneHints: fc.oneof(mostly(['east'], []), fc.constant(['west'])),
  });
  return fc
    .tuple(fc.array(endpoints, { maxLength: 5 }), mostly<number | undefined>(undefined, 0, 0, 0, 2))
    .map(([all, weight]) =>
      slice(
        'web',
        all.map(({ subnet, host, ...rest }) => endpoint(`10.0.${subnet}.${host}`, rest)),
        { key: `default/web-${nth}`, weight },
      ),
    );
}

test('changes to slices leave the tables as a recomputation would, validly at every write', async () => {
  const change = fc
    .nat(SLICES - 1)
    .chain((nth) => fc.tuple(fc.constant(nth), fc.option(slicesNumbered(nth), { freq: 8 })));
  const step = fc.record({
    changes: fc.array(change, { minLength: 1, maxLength: 2 }),
    damage: fc.option(fc.nat(), { freq: 2 }).chain((n) => mostly<number | null>(null, n)),
  });
  const start = fc.tuple(...Array.from({ length: SLICES }, (_, nth) => slicesNumbered(nth)));
  const spec = fc.record({
    externalPolicy: fc.constantFrom('Cluster' as const, 'Local' as const),
    affinitySeconds: fc.constantFrom(0, 60),
    algorithm: fc.constantFrom(undefined, 'least-connection' as const),
  });
  const steps = fc.array(step, { minLength: 12, maxLength: 12 });

  await fc.assert(
    fc.asyncProperty(spec, start, steps, async (rest, first, all) => {
      const { tables, cache, serve } = await startAgent();
      const slices: (EndpointSlice | null)[] = [...first];
      const services = [service('web', { ports: PORTS, ...rest })];
      const cluster = () => ({ services, slices: slices.filter((each) => each !== null) });
      await serve(cluster());

      for (const { changes, damage } of all) {
        const before = portsOf(cluster());
        const entries = [...tables.entries.values()];
        if (damage !== null) {
          tables.set({ ...entries[damage % entries.length], value: undefined });
          // The change arrives before the repair that the audit asks for.
          for await (const drifts of audit(tables, cache)) assert.ok(drifts.length <= 1);
        }
        const replay = new MemoryTables(tables);
        tables.log.length = 0;
        for (const [nth, changed] of changes)
          slices[nth] = changed && { ...changed, triggeredAt: performance.now() };
        await serve(cluster());

        const after = portsOf(cluster());
        for (const write of damage === null ? tables.log : []) {
          replay.set(write);
          assertBetween(replay, [before, after]);
        }
        assertHolds(tables, after);
      }
    }),
    { seed: 1, numRuns: 60 },
  );
});

test('one endpoint among 5,000 costs a few writes', async () => {
  const { tables, store, serve, settled } = await startAgent(undefined, { limit: 1 << 20 });
  const others = Array.from({ length: 49 }, (_, n) =>
    slice('web', pods(100, 100 * (n + 1)), { key: `default/web-${n + 1}0` }),
  );
  const services = [service('web', { ports: PORTS.slice(1) })];
  let own = pods(100, 0);
  await serve({ services, slices: [slice('web', own), ...others] });

  const tablesWritten = async (endpoints: typeof own) => {
    tables.log.length = 0;
    store.slices.put(slice('web', (own = endpoints)));
    await settled();
    return tables.log.map(({ table }) => table).join(' ');
  };
  assert.equal(await tablesWritten(own.with(5, pods(1, 9000)[0])), 'members backends members');
  assert.equal(await tablesWritten([...own, ...pods(1, 9001)]), 'members backends ports');
  assert.equal(await tablesWritten(own.slice(1)), 'backends ports backends members');
  assert.equal(await tablesWritten(own.with(7, pods(1, 9002)[0])), 'members backends members');
  const [port] = portsOf({ services, slices: [slice('web', own), ...others] });
  const addresses = (all: readonly unknown[]) => new Set(all.map((each) => JSON.stringify(each)));
  assert.deepEqual(
    addresses(tables.all('backends').map(({ value }) => value)),
    addresses(port.backends.Cluster),
  );
});

/** Port `i` is named `p${i + shift}`, so a shift passes every frontend to another port. */
function wide(name: string, ports: number, addresses: number, shift = 0, rest = {}) {
  const named = Array.from({ length: ports }, (_, i) => ({
    name: `p${i + shift}`,
    protocol: 'TCP' as const,
    port: 1000 + i,
    nodePort: 0,
  }));
  const clusterIPs = [`10.96.1.${name.charCodeAt(0)}`];
  const externalIPs = pods(addresses, 1 << 20).map(({ address }) => address);
  return {
    services: [service(name, { ports: named, clusterIPs, externalIPs, ...rest })],
    slices: [slice(name, pods(2), { ports: named.map((port) => ({ ...port, port: 8080 })) })],
  };
}

const together = (...all: Cluster[]): Cluster => ({
  services: all.flatMap(({ services }) => services),
  slices: all.flatMap(({ slices }) => slices),
});

test('Services too large for one transaction change hands without losing a frontend', async () => {
  const shape = fc.tuple(
    fc.constantFrom(1, 45, 60),
    fc.constantFrom(3, 100, 110),
    fc.constantFrom(0, 1, 100),
    fc.record({ createdAt: fc.nat(1), algorithm: fc.constantFrom('random', 'maglev') }),
  );
  const step = fc.record({ a: fc.option(shape), b: fc.option(shape), restart: fc.boolean() });
  await fc.assert(
    fc.asyncProperty(fc.array(step, { minLength: 4, maxLength: 4 }), async (steps) => {
      let agent = await startAgent(undefined, { limit: 1 << 20 });
      for (const { a, b, restart } of steps) {
        if (restart) agent = await startAgent(agent.tables, { limit: 1 << 20 });
        const cluster = together(...(a ? [wide('a', ...a)] : []), ...(b ? [wide('b', ...b)] : []));
        await agent.serve(cluster);
        const ports = portsOf(cluster);
        const wanted = new Set(ports.flatMap(({ frontends }) => frontends.map(formatDestination)));
        for (const write of agent.tables.log.splice(0)) {
          if (write.table !== 'services' || write.value) continue;
          assert.ok(!wanted.has(formatDestination(write)), 'a wanted frontend was deleted');
        }
        assertHolds(agent.tables, ports);
      }
    }),
    { seed: 1, numRuns: 3 },
  );
});

test('other Services wait neither for a large one nor for its table to grow', async () => {
  const { tables, store, reconciler, serve } = await startAgent(undefined, { limit: 1 << 20 });
  const small = { services: [service('web')], slices: [slice('web', pods(1))] };
  await serve(small);
  tables.sizes.services = 100;
  const grow = tables.grow.bind(tables);
  let written = 0;
  const change = async (first: number) => {
    const before = tables.log.length;
    store.slices.put(slice('web', pods(1, first)));
    assert.deepEqual(await once(reconciler, 'programmed'), ['default/web']);
    written = tables.log.length - before;
  };
  let duringWrites: Promise<void> | undefined;
  tables.grow = async (need) => {
    await change(2);
    await grow(need);
    duringWrites = sleep(20).then(() => change(3));
  };
  await serve(together(small, wide('a', 200, 100)));
  await duringWrites;
  assert.ok(written > 0 && written < 3000, `${written} writes went first`);
  assert.equal(tables.all('services').length, 200 * 101 + 1);
});

test('of two large Services that do not fit together, one is refused whole', async () => {
  const { tables, events, serve } = await startAgent(undefined, { limit: 7000 });
  const second = wide('b', 40, 0, 0, { externalIPs: pods(110, 9).map(({ address }) => address) });
  await serve(together(wide('a', 40, 110), second));
  assertHolds(tables, portsOf(wide('a', 40, 110)));
  assert.deepEqual(
    events.map(({ reason, service }) => [reason, service]),
    [['ServiceDoesNotFit', 'default/b']],
  );
});

test('addresses past the limit are refused with a warning, and the ClusterIP is served', async () => {
  const { tables, events, serve } = await startAgent(undefined, { limit: 1 << 20 });
  await serve(wide('a', 1, 100_000));
  assert.equal(tables.all('services').length, MAX_ADDRESSES);
  assert.ok(tables.all('services').some(({ address }) => address === '10.96.1.97'));
  assert.deepEqual(
    events.map(({ reason }) => reason),
    ['AddressesLeftOut'],
  );
});
