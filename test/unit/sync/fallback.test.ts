import assert from 'node:assert/strict';
import { test } from 'node:test';
import fc from 'fast-check';
import { FALLBACK_BACKENDS } from '../../../src/datapath/maps/layout.gen.ts';
import { sum } from '../../../src/model/schedule-tables.ts';
import { stickySlot, weightedSlots } from '../../../src/sync/writers/fallback.ts';

const backendsWith = (weights) =>
  weights.map((weight, n) => ({ address: `10.0.0.${n + 1}`, port: 8080, weight }));
const shareOf = (backend, slots) => slots.filter((each) => each === backend).length / slots.length;

test('a backend’s share of the fallback is within one slot of its weight', () => {
  const weight = fc.oneof(fc.integer({ min: 1, max: 3 }), fc.integer({ min: 1, max: 1000 }));
  const weightLists = fc.array(weight, { minLength: 1, maxLength: 30 });
  fc.assert(
    fc.property(weightLists, fc.nat(), (weights, seed) => {
      const backends = backendsWith(weights);
      const slots = weightedSlots(backends, seed);
      assert.ok(slots.length > 0 && slots.length <= FALLBACK_BACKENDS);
      const tolerance = sum(weights) <= FALLBACK_BACKENDS ? 1e-9 : 1 / FALLBACK_BACKENDS;
      for (const backend of backends) {
        assert.ok(Math.abs(shareOf(backend, slots) - backend.weight / sum(weights)) < tolerance);
      }
      assert.deepEqual(weightedSlots(backends.toReversed(), seed), slots);
    }),
    { seed: 1, numRuns: 500 },
  );
});

for (const pick of [weightedSlots, stickySlot]) {
  test(`over many nodes, ${pick.name} gives a canary its share`, () => {
    const backends = backendsWith([2, 18, 80]);
    const slots = Array.from({ length: 5000 }, (_, seed) => pick(backends, seed)).flat();
    for (const backend of backends) {
      const ratio = shareOf(backend, slots) / (backend.weight / 100);
      assert.ok(ratio > 0.8 && ratio < 1.2, `weight ${backend.weight} got ${ratio} times its due`);
    }
  });
}
