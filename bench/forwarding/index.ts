import { metric } from '../../test/lab/agent.ts';
import { type Host, Lab } from '../../test/lab/index.ts';
import { type Contender, CONTENDERS } from '../contenders.ts';
import { mapMebibytes } from '../memory.ts';
import { grouped, inTurns, type Measure, type Trials } from '../measure.ts';
import { Rig } from './rig.ts';

const FLOWS = 1024;
const BARE_HOOKS = { holdfast: 'tc', xdp: 'xdp' } as const;

export const forwarding: Measure = async (session) => {
  for (const network of session.networks) {
    const lab = await Lab.start({ nodes: 0, proxy: 'none', network });
    const client = await lab.addOutsider('client');
    const idle = await Rig.addTo(lab, client);
    const net = async (cost: Promise<number>): Promise<number> =>
      (await cost) - (await idle.generatorCost(FLOWS));

    const trials = new Map<Contender, Trials>();
    for (const contender of session.among('iptables', 'nftables', 'holdfast', 'xdp')) {
      const forward = await setUp(lab, client, contender);
      trials.set(contender, { 'forwarded, ns': () => net(forward()) });
    }
    for (const contender of network === 'routed' ? session.among('holdfast', 'xdp') : []) {
      const bounce = await setUpBare(lab, client, BARE_HOOKS[contender]);
      const bare = { 'sent back by an empty program, ns': () => net(bounce()) };
      trials.set(contender, { ...trials.get(contender), ...bare });
    }
    await inTurns(session, network, trials);
    await lab.stop();
  }
};

/** Nanoseconds for each packet, the generator's cost included. */
type Cost = () => Promise<number>;

async function setUp(lab: Lab, client: Host, contender: Contender): Promise<Cost> {
  const rig = await Rig.addTo(lab, client);
  await rig.node.useProxy(CONTENDERS[contender].proxy, CONTENDERS[contender].flags);
  await lab.synced();
  const frames = await rig.frames(FLOWS);
  await rig.establish(frames);
  // Flannel masquerades these flows, so they leave as skbs whichever hook met them first.
  const leavesByXdp = contender === 'xdp' && lab.network !== 'vxlan';
  return () => (leavesByXdp ? rig.forwardingCostToXdpSink(frames) : rig.forwardingCost(frames));
}

async function setUpBare(lab: Lab, client: Host, hook: 'tc' | 'xdp'): Promise<Cost> {
  const rig = await Rig.addTo(lab, client);
  await rig.bounce(hook);
  const frames = await rig.frames(FLOWS);
  return () => (hook === 'xdp' ? rig.forwardingCostToXdpSink(frames) : rig.forwardingCost(frames));
}

export const flows: Measure = async ({ record }) => {
  const lab = await Lab.start({ nodes: 0, proxy: 'none' });
  const rig = await Rig.addTo(lab, await lab.addOutsider('client'));
  await rig.addBackends(64);
  for (const count of [2 ** 10, 2 ** 16, 2 ** 20]) {
    await rig.node.useProxy('none');
    const generatorCost = await rig.generatorCost(Math.min(count, 2 ** 16));
    const size = Math.max(2 ** 17, count + count / 16);
    const flags = (size: number): string[] => [
      `--min-flows=${size}`,
      '--conntrack-udp-timeout=10m',
    ];
    const requireAllHeld = async (): Promise<void> => {
      const held = await metric(rig.node, 'holdfast_flows ');
      if (held < count) throw new Error(`the table holds ${held} of ${count} flows`);
    };
    await rig.node.useProxy('holdfast', flags(size));
    // The first burst opens the flows, and is never the best.
    const cost = await rig.forwardingCost(await rig.frames(count), count > 2 ** 16 ? 4 : 12);
    await requireAllHeld();
    const label = `${grouped(count)} flows`;
    record(`${label}: CPU per packet, ns`, 'holdfast', cost - generatorCost);
    record(`${label}: all maps, MiB`, 'holdfast', mapMebibytes(rig.node));

    await rig.node.holdfast.stop();
    const start = performance.now();
    await rig.node.holdfast.start(flags(2 * size));
    record(`${label}: restart into a larger table, ms`, 'holdfast', performance.now() - start);
    await requireAllHeld();
  }
  await rig.lab.stop();
};
