import assert from 'node:assert/strict';
import { test } from 'node:test';
import fc from 'fast-check';
import { audit } from '../../../src/sync/audit.ts';
import type { EndpointSlice } from '../../../src/kube/objects.ts';
import { endpoint, pods, portsOf, service, slice } from './fixtures.ts';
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

test('one endpoint among 5,000 costs a few writes, and no other slice is read', async () => {
  const { tables, store, serve, settled } = await startAgent(undefined, { limit: 1 << 20 });
  let reads = 0;
  const others = Array.from({ length: 49 }, (_, n) => {
    const endpoints = pods(100, 100 * (n + 1));
    const plain = slice('web', [], { key: `default/web-${n + 1}0` });
    return Object.defineProperty(plain, 'endpoints', { get: () => (reads++, endpoints) });
  });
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
  reads = 0;
  assert.equal(await tablesWritten([...own, ...pods(1, 9001)]), 'members backends ports');
  assert.equal(await tablesWritten(own.slice(1)), 'backends ports backends members');
  assert.equal(await tablesWritten(own.with(7, pods(1, 9002)[0])), 'members backends members');
  assert.equal(reads, 0);
  const [port] = portsOf({ services, slices: [slice('web', own), ...others] });
  const addresses = (all: readonly unknown[]) => new Set(all.map((each) => JSON.stringify(each)));
  assert.deepEqual(
    addresses(tables.all('backends').map(({ value }) => value)),
    addresses(port.backends.Cluster),
  );
});
