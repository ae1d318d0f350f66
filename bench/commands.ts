// How soon the commands start, and what a long listing costs them.
import { Lab, run } from '../test/lab/index.ts';
import type { Command } from '../test/lab/process.ts';
import { fillFlows } from './forwarding/flows.ts';
import { Rig } from './forwarding/rig.ts';
import { grouped, type Measure } from './measure.ts';

const FLOW_COUNTS = [2 ** 18, 2 ** 20];
const TURNS_PER_ROUND = 10;
const BARE_NODE = [process.execPath, '-e', '0'];
const REPORT_PEAK = `data:text/javascript,${encodeURIComponent(`
  import { readFileSync, writeSync } from 'node:fs';
  process.on('exit', () => writeSync(3, readFileSync('/proc/self/status')));
`)}`;

export const commands: Measure = async ({ record, rounds }) => {
  const lab = await Lab.start({ nodes: 0, proxy: 'none' });
  const client = await lab.addOutsider('client');

  const small = await Rig.addTo(lab, client);
  await fillFlows(small, 1);
  for (let turn = 0; turn < rounds * TURNS_PER_ROUND; turn++) {
    const bare = await millisecondsOf(BARE_NODE);
    const times = {
      '--help': await millisecondsOf([...small.node.holdfast.program, '--help']),
      'map dump services': await millisecondsOf(onPins(small, 'map dump services')),
    };
    for (const [words, time] of Object.entries(times)) {
      record(`${words}: start-up, times bare Node’s`, 'holdfast', time / bare);
    }
  }

  for (const count of FLOW_COUNTS) {
    const rig = await Rig.addTo(lab, client);
    await fillFlows(rig, count);
    for (const words of ['map dump flows', 'flow list --json']) {
      const peak = await peakOfListing(onPins(rig, words), count);
      record(`${words}, ${grouped(count)} flows: process peak, MiB`, 'holdfast', peak);
    }
  }
  await lab.stop();
};

function onPins({ node: { holdfast } }: Rig, words: string): Command {
  return [...holdfast.program, ...words.split(' '), `--bpf-root=${holdfast.bpfRoot}`];
}

async function millisecondsOf(command: Command): Promise<number> {
  const start = performance.now();
  await run(command);
  return performance.now() - start;
}

/** In MiB. The listing is counted and thrown away: it is too long to keep. */
async function peakOfListing(command: Command, rows: number): Promise<number> {
  const script = 'set -o pipefail; exec 3>&1; "$@" | wc -l';
  const env = { NODE_OPTIONS: `--import=${REPORT_PEAK}` };
  const output = await run(['bash', '-c', script, 'bash', ...command], { env });
  const lines = Number(/(\d+)\n$/.exec(output)?.[1]);
  const kibibytes = Number(/VmHWM:\s*(\d+)/.exec(output)?.[1]);
  if (!(lines >= rows && kibibytes > 0)) {
    throw new Error(`${command.join(' ')} printed ${lines} lines for ${rows} flows`);
  }
  return kibibytes / 2 ** 10;
}
