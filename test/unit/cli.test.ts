import assert from 'node:assert/strict';
import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { text } from 'node:stream/consumers';
import { test } from 'node:test';
import fc from 'fast-check';
import { HOLDFAST } from '../../src/cli/commands.ts';
import { commandHelp } from '../../src/cli/help.ts';
import { alignRows, toJson } from '../../src/cli/output.ts';
import { route } from '../../src/cli/route.ts';
import { formatRecord } from '../../src/log.ts';
import { PLUGIN } from '../../src/plugin/commands.ts';

const source = (path) => new URL(`../../src/${path}`, import.meta.url).pathname;
const start = (...args) => spawn(process.execPath, ['--import', 'tsx', ...args]);

async function finish(child) {
  const [stdout, stderr, [status]] = await Promise.all([
    text(child.stdout),
    text(child.stderr),
    once(child, 'exit'),
  ]);
  return { status, stdout, stderr };
}
const holdfast = (...args) => finish(start(source('cli/main.ts'), ...args));

test('--help lists every command', async () => {
  const { status, stdout } = await holdfast('--help');
  assert.equal(status, 0);
  for (const { name, hidden } of HOLDFAST.commands)
    assert.equal(stdout.includes(`  ${name} `), !hidden, name);
});

test("every command's help fits a terminal", async () => {
  const all = [HOLDFAST, PLUGIN].flatMap((program) =>
    program.commands.map((one) => [program, one]),
  );
  for (const [program, entry] of all) {
    const help = commandHelp(program, entry, (await entry.load()).default);
    assert.deepEqual(
      help.split('\n').filter((line) => line.length > 100),
      [],
      entry.name,
    );
  }
});

test('a mistake gives one escaped line and status 2', async () => {
  const mistakes = [
    [['verison'], 'unknown command "verison". Did you mean version?'],
    [['version', '--jsno'], 'unknown flag --jsno. Did you mean --json?'],
    [['version', '\x1b[2J'], 'unexpected argument "\\u001b[2J". Usage: holdfast version [flags]'],
    [['completion'], 'SHELL is missing. Usage: holdfast completion SHELL [flags]'],
  ];
  for (const [args, message] of mistakes) {
    assert.deepEqual(await holdfast(...args), {
      status: 2,
      stdout: '',
      stderr: `holdfast: ${message}\n`,
    });
  }
});

test('global flags may stand before or inside the name of a command', () => {
  const entry = { name: 'map dump' };
  assert.deepEqual(
    route({ ...HOLDFAST, commands: [entry] }, ['--bpf-root', 'map', 'map', '-j', 'dump', 'flows']),
    {
      words: ['map', 'dump'],
      entry,
      rest: ['--bpf-root', 'map', '-j', 'flows'],
    },
  );
});

test('bash completes commands, flags and arguments', async () => {
  const script = `
    holdfast() { "$NODE" --import tsx "$MAIN" "$@"; }
    source <(holdfast completion bash)
    try() { COMP_WORDS=(holdfast "$@") COMP_CWORD=$#; _holdfast; echo "\${COMPREPLY[*]}"; }
    try vers; try version --j; try --bpf-root = /x completion ''`;
  const env = { ...process.env, NODE: process.execPath, MAIN: source('cli/main.ts') };
  const { stdout } = await finish(spawn('bash', ['--norc', '-c', script], { env }));
  assert.equal(stdout, 'version\n--json\nbash zsh\n');
});

test('a reader that has gone ends the command cleanly', async () => {
  const child = start(source('cli/main.ts'), '--help');
  child.stdout.destroy();
  const [stderr, [status]] = await Promise.all([text(child.stderr), once(child, 'exit')]);
  assert.deepEqual({ status, stderr }, { status: 0, stderr: '' });
});

test('a long listing is valid JSON, or a table without colour', async () => {
  const script = `
    import { printRows } from ${JSON.stringify(source('cli/output.ts'))};
    const rows = Array.from({ length: 2500 }, (_, n) => ({ n }));
    await printRows(rows, {}, { json: true });
    await printRows(rows, { N: ({ n }) => ({ text: String(n), style: 'red' }) }, { json: false });`;
  const { stdout } = await finish(start('--input-type=module', '--eval', script));
  const [json, table] = stdout.split('\nN\n');
  const numbers = Array.from({ length: 2500 }, (_, n) => n);
  assert.deepEqual(
    JSON.parse(json).map(({ n }) => n),
    numbers,
  );
  assert.equal(table, `${numbers.join('\n')}\n`);
});

test('columns line up after escaping', () => {
  assert.equal(
    alignRows([
      ['a\nb', 1, 'x'],
      ['c', undefined, 2n],
    ]),
    'a\\nb  1  x\nc     -  2',
  );
});

test('no text can put a control character in a log line, a table or JSON', () => {
  const nasty = fc.string({ unit: fc.constantFrom(...'a "\\\n\r\x1b\x7f\x9b\u202e\u2028é') });
  const staysText = fc.property(nasty, (value) => {
    const record = `${JSON.stringify({ level: 'info', time: 'T', value, msg: value })}\n`;
    const json = formatRecord(record, 'json');
    for (const line of [json, formatRecord(record, 'text'), alignRows([[value]]), toJson(value)]) {
      assert.match(line, /^[ -~é]*$/);
    }
    assert.equal(JSON.parse(json).value, value);
  });
  fc.assert(staysText, { seed: 1 });
});
