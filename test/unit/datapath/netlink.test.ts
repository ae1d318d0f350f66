import assert from 'node:assert/strict';
import { test } from 'node:test';
import fc from 'fast-check';
import { encode, s32 } from '../../../src/datapath/maps/codec.ts';
import {
  attribute,
  Attributes,
  message,
  parseAnswer,
} from '../../../src/datapath/netlink/message.ts';

const [ERROR, DONE, NEWLINK] = [2, 3, 16];

test('attributes of any length are found again, nested or not', () => {
  const property = fc.property(fc.array(fc.uint8Array()), (payloads) => {
    const list = payloads.map((payload, type) => attribute(type, Buffer.from(payload)));
    const nested = new Attributes(attribute(7, list)).nested(7);
    payloads.forEach((payload, type) => assert.deepEqual(nested.bytes(type), Buffer.from(payload)));
    assert.equal(nested.bytes(payloads.length), undefined);
  });
  fc.assert(property, { seed: 1 });
});

test("a refusal carries the errno's name and the kernel's explanation", () => {
  const refusal = (...rest) => message(ERROR, 0, [encode(s32, -22), Buffer.alloc(16), ...rest]);
  assert.throws(() => parseAnswer(refusal()), { code: 'EINVAL', message: 'invalid argument' });
  assert.throws(() => parseAnswer(refusal(attribute(1, 'Bad kind'))), { message: 'Bad kind' });
});

test('a dump that was interrupted says so', () => {
  const dump = (flags) =>
    Buffer.concat([
      message(NEWLINK, flags, [Buffer.from('link')]),
      message(DONE, 0, [encode(s32, 0)]),
    ]);
  assert.deepEqual(parseAnswer(dump(0)), { payloads: [Buffer.from('link')], interrupted: false });
  assert.equal(parseAnswer(dump(0x10)).interrupted, true);
});
