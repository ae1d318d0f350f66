import assert from 'node:assert/strict';
import { test } from 'node:test';
import { setImmediate as nextTurn } from 'node:timers/promises';
import { allInOrder } from '../../../src/plugin/in-order.ts';

test('of two refusals, the first asked for is reported, though it arrives last', async () => {
  const late = nextTurn().then(() => Promise.reject(new Error('pods')));
  await assert.rejects(allInOrder([late, Promise.reject(new Error('services'))]), /pods/);
});

test('answers keep the order of their requests', async () => {
  assert.deepEqual(await allInOrder([nextTurn('pod'), Promise.resolve(80)]), ['pod', 80]);
});
