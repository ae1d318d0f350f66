import assert from 'node:assert/strict';
import { test } from 'node:test';
import fc from 'fast-check';
import { namedByOwnNat } from '../../../src/node/observe/own-nat.ts';
import { ACCEPT, transfer, within } from '../../../src/node/observe/rules/model.ts';

const DNAT = { ...ACCEPT, name: 'DNAT' };
const rule = (action, ...matches) => ({ matches, actions: [action] });
const to = (field, range, negated) => within({ field }, [range.map(BigInt)], negated);

function named(chains) {
  const bases = [{ name: 'PREROUTING', hook: 'prerouting', priority: -100, type: 'nat' }];
  return namedByOwnNat([
    { families: ['IPv4'], bases, chains: new Map(Object.entries(chains)), sets: new Map() },
  ]);
}

test('covers just what the rules name, with no overlap, which the kernel would refuse', async () => {
  const range = fc.tuple(fc.nat(20), fc.nat(5)).map(([first, more]) => [first, first + more]);
  const holds = ([first, last], number) => first <= number && number <= last;
  await fc.assert(
    fc.asyncProperty(fc.array(range), fc.array(range), async (addresses, ports) => {
      const rules = [
        ...addresses.map((each) => rule(DNAT, to('daddr', each))),
        ...ports.map((each) => rule(DNAT, to('dport', each))),
      ];
      const found = await named({ PREROUTING: rules });
      const count = (address, port) =>
        found.filter((each) => holds(each.addresses, address) && holds(each.ports, port)).length;
      for (let number = 1; number < 30; number++) {
        assert.equal(count(number, 80), Number(addresses.some((each) => holds(each, number))));
        assert.equal(count(0, number), Number(ports.some((each) => holds(each, number))));
      }
    }),
    { seed: 1, numRuns: 100 },
  );
});

test('a jump can name the address; an exception, an accept and a hostPort name none', async () => {
  const found = await named({
    PREROUTING: [
      rule(transfer('jump', 'mine'), to('daddr', [5, 6])),
      rule(DNAT, to('daddr', [7, 7], true)),
      rule(ACCEPT, to('daddr', [8, 8])),
      rule(transfer('jump', 'CNI-HOSTPORT-DNAT')),
    ],
    mine: [rule(DNAT)],
    'CNI-HOSTPORT-DNAT': [rule(DNAT, to('daddr', [9, 9]))],
  });
  assert.deepEqual(found, [{ family: 'IPv4', addresses: [5n, 6n], ports: [0, 65535] }]);
});
