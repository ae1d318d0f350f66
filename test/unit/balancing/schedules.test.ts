import assert from 'node:assert/strict';
import { createHash } from 'node:crypto';
import { test } from 'node:test';
import fc from 'fast-check';
import type { Backend } from '../../../src/model/proxied-port.ts';
import { MAX_SCHEDULED_BACKENDS, scheduleOf, tableOf } from '../../../src/model/schedule.ts';
import { MAGLEV_LENGTH, smoothOrder, sum, turnsFor } from '../../../src/model/schedule-tables.ts';
import { ALGORITHMS } from '../../../src/config/agent-config.ts';
import { type Algorithm, MAX_WEIGHT } from '../../../src/kube/objects.ts';
import { pods, portsOf, service, slice } from '../sync/fixtures.ts';

fc.configureGlobal({ seed: 1, numRuns: 40 });

const weightLists = (max: number) =>
  fc.array(fc.integer({ min: 1, max }), { minLength: 2, maxLength: 40, size: 'max' });

const backendsWeighing = (weights: readonly number[], first = 1): Backend[] =>
  pods(weights.length, first).map(({ address }, n) => ({
    address,
    port: 8080,
    onNode: false,
    weight: weights[n],
  }));

const equal = (count: number) => new Array<number>(count).fill(1);

/** The address that each place in the table leads to. */
function places(algorithm: Algorithm, backends: readonly Backend[]) {
  const schedule = scheduleOf('default/web', algorithm, backends);
  const table = tableOf(schedule);
  assert.equal(table.length, schedule.length);
  return Array.from(table, (index) => schedule.slots[index].address);
}

function tally<T>(items: Iterable<T>) {
  const counts = new Map<T, number>();
  for (const item of items) counts.set(item, (counts.get(item) ?? 0) + 1);
  return (item: T) => counts.get(item) ?? 0;
}

test('a round gives each backend exactly its share', () => {
  fc.assert(
    fc.property(weightLists(MAX_WEIGHT), (weights) => {
      const backends = backendsWeighing(weights);
      const round = places('round-robin', backends);
      const count = tally(round);
      for (const [n, { address }] of backends.entries()) {
        assert.equal(count(address) * sum(weights), weights[n] * round.length);
      }
    }),
  );
});

test('a round spreads the turns of a heavy backend among the light ones', () => {
  assert.equal(smoothOrder(turnsFor([50, 10, 10])).join(''), '0001002');
  assert.doesNotMatch(smoothOrder([20, ...equal(20)]).join(' '), /\b0 0 0\b/);
});

test('weights too large for a round are scaled down, and leave no backend out', () => {
  const weights = [...equal(200).fill(1000), ...equal(200).fill(499), 1];
  const turns = turnsFor(weights);
  assert.ok(sum(turns) <= 0xffff);
  assert.ok(Math.abs(turns[0] / turns[200] - 2) < 0.02);
  assert.equal(turns.at(-1), 1);
});

test('a Maglev table follows the weights', () => {
  fc.assert(
    fc.property(weightLists(MAX_WEIGHT), (weights) => {
      const backends = backendsWeighing(weights);
      const count = tally(places('maglev', backends));
      for (const [n, { address }] of backends.entries()) {
        const share = weights[n] / sum(weights);
        assert.ok(Math.abs(count(address) - share * MAGLEV_LENGTH) <= 1 + share * weights.length);
      }
    }),
  );
});

test('removing one of N backends moves its 1/N of a Maglev table, and under 2% besides', () => {
  const sizes = fc.integer({ min: 3, max: 200 });
  fc.assert(
    fc.property(sizes, fc.nat(1 << 20), fc.nat(), (size, first, nth) => {
      const backends = backendsWeighing(equal(size), first);
      const leaver = backends[nth % size];
      const before = places('maglev', backends);
      const after = places('maglev', backends.toSpliced(nth % size, 1));
      assert.ok(Math.abs(tally(before)(leaver.address) - MAGLEV_LENGTH / size) < 1);
      const moved = before.filter(
        (address, n) => address !== leaver.address && address !== after[n],
      );
      assert.ok(moved.length < 0.02 * MAGLEV_LENGTH, `${moved.length} places moved`);
    }),
  );
});

test('a schedule does not depend on the order of arrival', () => {
  const shuffled = weightLists(9).chain((weights) => {
    const backends = backendsWeighing(weights);
    const all = [...backends, { ...backends[0], port: 9090 }];
    return fc.tuple(fc.constant(all), fc.shuffledSubarray(all, { minLength: all.length }));
  });
  fc.assert(
    fc.property(shuffled, fc.constantFrom(...ALGORITHMS), ([one, other], algorithm) => {
      assert.deepEqual(scheduleOf('a/b', algorithm, one), scheduleOf('a/b', algorithm, other));
    }),
  );
});

test('a Maglev table is the same on every node, for every port, and in every release', () => {
  const backends = backendsWeighing([1, 2, 5]);
  const table = places('maglev', backends);
  const elsewhere = backends.map((each, n) => ({ ...each, onNode: n === 1, port: 9000 + n }));
  assert.deepEqual(places('maglev', elsewhere), table);
  assert.equal(
    createHash('sha256').update(table.join()).digest('hex').slice(0, 16),
    '678c377cb0efc696',
  );
});

test('a set too large for a table gives a place to as many as fit', () => {
  const backends = backendsWeighing(equal(MAX_SCHEDULED_BACKENDS + 10));
  assert.equal(new Set(places('maglev', backends)).size, MAX_SCHEDULED_BACKENDS);
});

test('only unequal weights and hashing make a schedule, and never for one backend', () => {
  const scheduled = (algorithm: Algorithm, weights: number[]) => {
    const slices = weights.map((weight, n) => slice('web', pods(1, n), { key: `${n}`, weight }));
    const [port] = portsOf({ services: [service('web', { algorithm })], slices });
    return port.schedules?.Cluster?.table;
  };
  for (const algorithm of ALGORITHMS) assert.equal(scheduled(algorithm, [7, 0]), undefined);
  assert.deepEqual(
    ALGORITHMS.map((algorithm) => [scheduled(algorithm, [3, 3, 0]), scheduled(algorithm, [1, 3])]),
    [
      [undefined, 'order'],
      [undefined, 'order'],
      [undefined, 'none'],
      ['maglev', 'maglev'],
      ['maglev', 'maglev'],
    ],
  );
});
