import assert from 'node:assert/strict';
import { test } from 'node:test';
import fc from 'fast-check';
import { formatDuration, parseDuration } from '../../src/config/duration.ts';
import { parseFlags, withDefaults } from '../../src/config/flags.ts';
import { boolean, integer, listOf, text } from '../../src/config/values.ts';
import { HoldfastError } from '../../src/errors.ts';

const seed = 1;
const FLAGS = {
  'node-name': { type: text('NAME'), help: '', default: 'here' },
  v: { type: integer(-99), short: 'v', help: '' },
  all: { type: boolean, short: 'a', help: '' },
  item: { type: listOf(text('X')), help: '' },
};
const parse = (line: string) => parseFlags(FLAGS, line.split(' '));

for (const [line, given, args = []] of [
  ['--node-name=a', { 'node-name': 'a' }],
  ['--node_name a', { 'node-name': 'a' }],
  ['--node-name --all', { 'node-name': '--all' }],
  ['--node-name=a --node-name=', { 'node-name': '' }],
  ['-v2', { v: 2 }],
  ['-v=2', { v: 2 }],
  ['-v -2', { v: -2 }],
  ['--v=0x10', { v: 16 }],
  ['--v=010', { v: 8 }],
  ['-a', { all: true }],
  ['--all=F', { all: false }],
  ['--all false', { all: true }, ['false']],
  ['--item=a,"b" x --item c', { item: ['a', 'b', 'c'] }, ['x']],
  ['- -- --all', {}, ['-', '--all']],
] as const) {
  test(`reads ${line}`, () => assert.deepEqual(parse(line), { given, args }));
}

for (const [line, message] of [
  ['--node-nmae=a', 'unknown flag --node-nmae. Did you mean --node-name?'],
  ['--constructor', 'unknown flag --constructor'],
  ['-x', 'unknown flag -x'],
  ['--v', /--v needs a value: a whole number/],
  ['--v=09', /--v: "09" is not valid: expected a whole number/],
  ['--v=2147483648', /from -99 to 2147483647/],
  ['--all=yes', '--all: "yes" is not valid: expected true or false'],
] as const) {
  test(`refuses ${line}`, () => assert.throws(() => parse(line), { code: 'usage', message }));
}

test('defaults fill in only what was not given', () => {
  assert.equal(withDefaults(FLAGS, {})['node-name'], 'here');
  assert.equal(withDefaults(FLAGS, { 'node-name': '' })['node-name'], '');
});

test('any value arrives unchanged in either spelling', () => {
  const survives = fc.property(fc.string({ unit: 'binary' }), (value) => {
    for (const argv of [[`--node-name=${value}`], ['--node-name', value]]) {
      assert.equal(parseFlags(FLAGS, argv).given['node-name'], value);
    }
  });
  fc.assert(survives, { seed });
});

test('any command line is read or refused with a usage error', () => {
  const piece = fc.oneof(fc.constantFrom('-', '--', '=', 'v', 'all', 'item', '\n'), fc.string());
  const word = fc.array(piece, { maxLength: 4 }).map((pieces) => pieces.join(''));
  const neverCrashes = fc.property(fc.array(word), (argv) => {
    try {
      parseFlags(FLAGS, argv);
    } catch (error) {
      assert.ok(error instanceof HoldfastError && error.code === 'usage', String(error));
    }
  });
  fc.assert(neverCrashes, { seed, numRuns: 1000 });
});

test("durations follow Go's notation", () => {
  const good = {
    '0': 0,
    '1h0m0s': 3_600_000,
    '1.5s': 1500,
    '.5m': 30_000,
    '2000µs': 2,
    '-1s': -1000,
  };
  for (const [given, ms] of Object.entries(good)) assert.equal(parseDuration(given), ms, given);
  for (const given of ['', '5', '1d', 's', '.s', '1s ', '1h-1m', '1e3s', '9999999h']) {
    assert.equal(parseDuration(given), undefined, given);
  }
});

test('a formatted duration reads back', () => {
  const roundTrip = fc.property(fc.nat(), (ms) => {
    assert.equal(Math.round(parseDuration(formatDuration(ms))), ms);
  });
  fc.assert(roundTrip, { seed });
});
