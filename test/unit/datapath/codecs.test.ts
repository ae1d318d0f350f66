import assert from 'node:assert/strict';
import { execFileSync } from 'node:child_process';
import { test } from 'node:test';
import fc from 'fast-check';
import { encode } from '../../../src/datapath/maps/codec.ts';
import { packEntries, unpackEntries } from '../../../src/datapath/maps/entries.ts';
import * as layout from '../../../src/datapath/maps/layout.gen.ts';
import { parseAddress } from '../../../src/net/address.ts';

const { MAPS } = layout;
const address = fc.oneof(fc.ipV4(), fc.ipV6()).map((text) => parseAddress(text)!);
const slot = fc.record({
  key: fc.record({ id: fc.bigInt(0n, 2n ** 64n - 1n), scope: fc.nat(1), index: fc.nat() }),
  value: fc.record({
    backend: fc.record({ address, port: fc.nat(65535), flags: fc.nat(1) }),
    weight: fc.nat(),
  }),
});

test('the generated layout matches the built object', () => {
  execFileSync(process.execPath, ['--import', 'tsx', 'scripts/generate-layout.ts', '--check']);
});

test('addresses are stored IPv4-mapped, and ports big-endian', () => {
  const key = { address: '10.96.0.1', port: 443, protocol: layout.Protocol.UDP };
  const bytes = encode(layout.frontendKeyCodec, key);
  assert.equal(bytes.toString('hex'), '00000000000000000000ffff0a600001' + '01bb' + '11' + '00');
});

test('entries come back as they were packed', () => {
  const property = fc.property(fc.array(slot), (entries) => {
    const unpacked = unpackEntries(MAPS.backends, packEntries(MAPS.backends, entries));
    assert.deepEqual(
      unpacked,
      structuredClone(entries).map((entry) => ({ ...entry, intact: true })),
    );
  });
  fc.assert(property, { seed: 1 });
});

test('the seal follows the formula in layout.h', () => {
  const property = fc.property(slot, (entry) => {
    const { keys, values } = packEntries(MAPS.backends, [entry]);
    const words = [...new Uint32Array(Uint8Array.from([...keys, ...values]).buffer)];
    const stored = words.pop()!;
    const expected = words.reduce((seal, word) => {
      const product = BigInt.asUintN(32, (seal ^ BigInt(word)) * 0x9e3779b1n);
      return BigInt.asUintN(32, product << 15n) | (product >> 17n);
    }, 0x686f6c64n);
    assert.equal(BigInt(stored), expected);
  });
  fc.assert(property, { seed: 1 });
});

test('one flipped bit in a key or a value breaks the seal', () => {
  const property = fc.property(
    slot,
    fc.constantFrom('keys', 'values'),
    fc.nat(),
    (entry, part, bit) => {
      const batch = packEntries(MAPS.backends, [entry]);
      batch[part][(bit >> 3) % batch[part].length] ^= 1 << (bit & 7);
      assert.equal(unpackEntries(MAPS.backends, batch)[0].intact, false);
    },
  );
  fc.assert(property, { seed: 1 });
});

test('a name that is too long is cut between characters, and spares the next field', () => {
  const bytes = encode(layout.portNameCodec, { service: 'é'.repeat(100), port: 'http' });
  assert.deepEqual(layout.portNameCodec.read(bytes, 0), { service: 'é'.repeat(63), port: 'http' });
});

test('enumerations are described by name, and unknown bits by number', () => {
  const port = { clusterCount: 2, localCount: 0, affinitySeconds: 0, flags: 2 | 64 };
  assert.deepEqual(layout.portCodec.describe(port), { ...port, flags: ['external-local', '64'] });
  assert.deepEqual(layout.frontendCodec.describe({ id: 255n, kind: 1 }), {
    id: '00000000000000ff',
    kind: 'node-port',
  });
});
