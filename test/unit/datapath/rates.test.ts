import assert from 'node:assert/strict';
import { test } from 'node:test';
import { formatQuantile, healthOf } from '../../../src/datapath/observe/health.ts';
import { rank } from '../../../src/datapath/observe/rates.ts';

const web = { service: 'default/web', port: 'http' };
const names = new Map([
  [1n, web],
  [2n, web],
  [3n, { service: 'default/db', port: '' }],
]);

function reading(atMs, ...rows) {
  const usages = rows.map(([id, backend, bytes]) => [
    backend,
    { id, backend, open: 1, connections: 0, packets: 0, bytes, ...healthOf() },
  ]);
  return { atMs, names, usages: new Map(usages) };
}

test('families add up, the busiest comes first, and a forgotten total is no negative rate', () => {
  const before = reading(0, [3n, 'db', 9000], [1n, 'v4', 100]);
  const now = reading(2000, [3n, 'db', 10], [1n, 'v4', 300], [2n, 'v6', 600], [4n, 'deleted', 5]);
  const rows = rank(before, now).map(({ service, open, bytesPerSecond, backends }) => [
    service,
    open,
    bytesPerSecond,
    backends.map(({ backend }) => backend),
  ]);
  assert.deepEqual(rows, [
    ['default/web', 2, 400, ['v6', 'v4']],
    ['default/db', 1, 0, ['db']],
  ]);
});

test('a quantile of handshake time is the bound of its bucket', () => {
  const handshakes = [0, 50, 0, 48, 0, 0, 0, 2];
  const quantiles = [0.5, 0.9, 0.99].map((share) => formatQuantile(handshakes, share));
  assert.deepEqual(quantiles, ['<0.26ms', '<4.1ms', '>260ms']);
  assert.equal(formatQuantile(healthOf().handshakes, 0.5), undefined);
});
