// Random packet sequences must fare through BPF NAT as they do through the kernel's NAT.
//
//   FUZZ_SEQUENCES=10000   a longer run, with a new seed
//   FUZZ_SEED=7            that seed
//   FUZZ_PAUSE_MS=12000    lets so much time pass at each change of backend
//   FUZZ_REPLAY='{...}'    only the sequence that a failure printed
import assert from 'node:assert/strict';
import { randomInt } from 'node:crypto';
import { after, test } from 'node:test';
import { addRules } from '../lab/packets/conditions.ts';
import { generate } from './sequences/generate.ts';
import { describe, faultsIn, shrink } from './sequences/judge.ts';
import { movesOf } from './sequences/moves.ts';
import { Stage } from './sequences/stage.ts';

const { FUZZ_SEQUENCES, FUZZ_SEED, FUZZ_PAUSE_MS, FUZZ_REPLAY } = process.env;
const AT_ONCE = 300;
const MOST_FAULTS_SHOWN = 12;

const stage = await Stage.start();
stage.pauseMs = Number(FUZZ_PAUSE_MS ?? 0);
after(() => stage.close());

const seed = Number(FUZZ_SEED ?? (FUZZ_SEQUENCES ? randomInt(2 ** 31) : 1));
const sequences = FUZZ_REPLAY
  ? [JSON.parse(FUZZ_REPLAY)]
  : generate(seed, Number(FUZZ_SEQUENCES ?? AT_ONCE));

test(`BPF NAT delivers what the kernel's NAT does (FUZZ_SEED=${seed})`, async (t) => {
  let compared = 0;
  const suspects = [];
  for (let start = 0; start < sequences.length; start += AT_ONCE) {
    const result = await faultsIn(stage, sequences.slice(start, start + AT_ONCE));
    compared += result.compared;
    suspects.push(...result.faults.map(({ sequence }) => sequence));
  }
  // On a busy machine a packet can arrive a turn late, so a fault must show twice.
  const { faults } = await faultsIn(stage, suspects.slice(0, AT_ONCE));
  const packets = sequences.flatMap(movesOf).filter((move) => typeof move === 'object').length;
  t.diagnostic(`${compared} of ${packets} packets compared; ${suspects.length} sequences suspect`);

  const smallest = await shrink(stage, faults.slice(0, MOST_FAULTS_SHOWN));
  const report = smallest.map(describe).join('\n\n');
  assert.ok(faults.length === 0, `${faults.length} sequences fail. Some, shrunk:\n\n${report}\n`);
  assert.ok(compared > 0.8 * packets, `the kernel let only ${compared} of ${packets} be compared`);
});

test('a planted fault is found, and shrunk to one step', async (t) => {
  await addRules(t, stage.bpf.node, 'forward', 'tcp flags & fin == fin drop');
  const steps = [
    { kind: 'send', from: 'client', bytes: 100 },
    { kind: 'reorder', from: 'backend' },
    { kind: 'close', from: 'client', half: false },
    { kind: 'open', packets: 3 },
  ].map((action) => ({ ...action, conversation: 0 }));
  const ends = { protocol: 'TCP', family: 'IPv4', client: 'pod', backend: 'local' };
  const { faults } = await faultsIn(stage, [{ ...ends, firstNumber: 1000, steps }]);
  const [smallest] = await shrink(stage, faults);
  assert.deepEqual(smallest.sequence.steps, [steps[2]]);
  assert.match(
    describe(smallest),
    /client 0: FIN ACK.*\n.*backend A gets FIN.*\n.*nothing arrives/,
  );
});
