import assert from 'node:assert/strict';
import { test } from 'node:test';
import fc from 'fast-check';
import { ListParser } from '../../../src/kube/api/list-parser.ts';
import { LineSplitter, MAX_OBJECT_BYTES } from '../../../src/kube/lines.ts';

fc.configureGlobal({ seed: 1, numRuns: 2000 });

const awkward = fc.string({ unit: fc.constantFrom(...'\\"{}[],\né😀a') });
const anyItem = fc.dictionary(awkward, fc.oneof(awkward, fc.jsonValue({ maxDepth: 2 })));
// Nested objects that begin like items must not be taken for items.
const apiItem = fc.tuple(awkward, fc.array(awkward, { maxLength: 3 })).map(([metadata, inner]) => ({
  metadata,
  inner: inner.map((name) => ({ metadata: name })),
}));
const items = fc.array(fc.oneof(anyItem, apiItem, apiItem), { maxLength: 8 });
const sizes = fc.array(fc.oneof(fc.integer({ min: 1, max: 8 }), fc.integer({ min: 1, max: 500 })), {
  minLength: 1,
});

function* chunksOf(text: string, lengths: number[]) {
  const bytes = Buffer.from(text);
  for (let at = 0, index = 0; at < bytes.length; index++) {
    yield bytes.subarray(at, (at += lengths[index % lengths.length]!));
  }
}

function parseList(chunks: Iterable<Buffer>) {
  const found: unknown[] = [];
  const parser = new ListParser((item) => found.push(item));
  for (const chunk of chunks) parser.push(chunk);
  return { ...(parser.end() as object), items: found };
}

test('a list parses as JSON.parse has it, however it is chunked, ordered and indented', () => {
  fc.assert(
    fc.property(
      items,
      awkward,
      sizes,
      fc.nat(2),
      fc.boolean(),
      (items, token, lengths, indent, itemsFirst) => {
        const metadata = { continue: token };
        const text = JSON.stringify(
          itemsFirst ? { items, metadata } : { metadata, items },
          null,
          indent,
        );
        assert.deepEqual(parseList(chunksOf(text, lengths)), JSON.parse(text));
      },
    ),
  );
});

test('a list that is cut short anywhere is never taken for whole', () => {
  fc.assert(
    fc.property(items, fc.nat(), (items, at) => {
      const bytes = Buffer.from(JSON.stringify({ metadata: {}, items }));
      assert.throws(() => parseList([bytes.subarray(0, at % bytes.length)]));
    }),
  );
});

test('lines come out whole, however they are chunked', () => {
  fc.assert(
    fc.property(items, sizes, (items, lengths) => {
      const lines = items.map((item) => JSON.stringify(item));
      const splitter = new LineSplitter();
      const chunks = [...chunksOf(`${lines.join('\n')}\n`, lengths)];
      assert.deepEqual(
        chunks.flatMap((chunk) => splitter.push(chunk)),
        lines,
      );
      assert.equal(splitter.midLine, false);
    }),
  );
});

test('an object without end is refused at the limit', () => {
  const endless = [Buffer.from('{"items":[{"a":"'), Buffer.alloc(MAX_OBJECT_BYTES, 'a')];
  const splitter = new LineSplitter();
  assert.throws(() => parseList(endless), /larger than 32 MiB/);
  assert.throws(() => endless.map((chunk) => splitter.push(chunk)), /larger than 32 MiB/);
});
