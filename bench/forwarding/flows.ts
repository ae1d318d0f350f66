// The forwarding measure again, with more flows than any cache holds.
import { metric } from '../../test/lab/agent.ts';
import { Lab } from '../../test/lab/index.ts';
import { stopConntrack } from '../../test/lab/packets/conditions.ts';
import { grouped, type Measure } from '../measure.ts';
import { mapMebibytes } from '../memory.ts';
import { Rig } from './rig.ts';

const COUNTS = [2 ** 10, 2 ** 16, 2 ** 20];
const TURNS_PER_ROUND = 3;

export const flows: Measure = async ({ record, rounds }) => {
  const lab = await Lab.start({ nodes: 0, proxy: 'none' });
  const client = await lab.addOutsider('client');
  const idle = await Rig.addTo(lab, client);
  const filled = [];
  for (const count of COUNTS) {
    const rig = await Rig.addTo(lab, client);
    // Its limit is the machine's, and may be below the largest count.
    await stopConntrack([rig.node]);
    const frames = await fillFlows(rig, count);
    filled.push({ rig, frames, count, label: `${grouped(count)} flows` });
  }

  for (let turn = 0; turn < rounds * TURNS_PER_ROUND; turn++) {
    for (const { rig, frames, count, label } of filled) {
      const cost = await rig.forwardingCost(frames, count > 2 ** 16 ? 1 : 12);
      const generatorCost = await idle.generatorCost(Math.min(count, 2 ** 16));
      record(`${label}: CPU per packet, ns`, 'holdfast', cost - generatorCost);
    }
  }

  for (const { rig, count, label } of filled) {
    record(`${label}: all maps, MiB`, 'holdfast', mapMebibytes(rig.node));
    await rig.node.holdfast.stop();
    const start = performance.now();
    await rig.node.holdfast.start(flagsWithRoomFor(2 * Math.max(count, 2 ** 17)));
    record(`${label}: restart into a larger table, ms`, 'holdfast', performance.now() - start);
    await requireHeld(rig, count);
  }
  await lab.stop();
};

/** Starts Holdfast on the rig and has it hold `count` flows. Returns a frame of each. */
export async function fillFlows(rig: Rig, count: number, flags: string[] = []): Promise<Buffer> {
  await rig.addBackends(64);
  await rig.node.useProxy('holdfast', [...flagsWithRoomFor(count), ...flags]);
  const frames = await rig.frames(count);
  await rig.forwardingCost(frames, 1);
  await requireHeld(rig, count);
  return frames;
}

/** The flow table is BPF NAT's. Nothing answers these flows, so they would neither grow it nor last. */
function flagsWithRoomFor(count: number): string[] {
  return [
    '--nat=bpf',
    `--min-flows=${Math.max(2 ** 17, count + count / 16)}`,
    '--conntrack-udp-timeout=30m',
  ];
}

async function requireHeld({ node }: Rig, count: number): Promise<void> {
  const held = await metric(node, 'holdfast_flows ');
  if (held < count) throw new Error(`the table holds ${held} of ${count} flows`);
}
