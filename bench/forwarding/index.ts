import { metric } from '../../test/lab/agent.ts';
import { CONTENDERS } from '../contenders.ts';
import { mapMebibytes } from '../memory.ts';
import { grouped, type Measure } from '../measure.ts';
import { Rig } from './rig.ts';

const FLOWS = 1024;

export const forwarding: Measure = async ({ networks, rounds, among, record }) => {
  for (const network of networks) {
    const rig = await Rig.start(network);
    const frames = await rig.frames(FLOWS);
    const totals = [];
    let generatorCost = Infinity;
    for (let round = 0; round < rounds; round++) {
      for (const contender of among('iptables', 'nftables', 'holdfast', 'xdp')) {
        await rig.node.useProxy('none');
        generatorCost = Math.min(generatorCost, await rig.generatorCost(FLOWS));
        await rig.node.useProxy(CONTENDERS[contender].proxy, CONTENDERS[contender].flags);
        await rig.lab.synced();
        await rig.establish(frames);
        const costs = [await rig.forwardingCost(frames)];
        if (contender === 'xdp') costs.push(await rig.forwardingCostToXdpSink(frames));
        totals.push({ contender, cost: Math.min(...costs) });
      }
    }
    // The least that the generator ever cost, so that a slow moment cannot flatter the ratios.
    console.error(`  the generator alone: ${generatorCost.toFixed(0)} ns`);
    for (const { contender, cost } of totals)
      record(`${network}, ns`, contender, cost - generatorCost);
    await rig.lab.stop();
  }
};

export const flows: Measure = async ({ record }) => {
  const rig = await Rig.start('routed');
  await rig.addBackends(64);
  for (const count of [2 ** 10, 2 ** 16, 2 ** 20]) {
    await rig.node.useProxy('none');
    const generatorCost = await rig.generatorCost(Math.min(count, 2 ** 16));
    const flags = [`--max-flows=${Math.max(2 ** 18, count + 1000)}`, '--conntrack-udp-timeout=10m'];
    await rig.node.useProxy('holdfast', flags);
    // The first burst opens the flows, and is never the best.
    const cost = await rig.forwardingCost(await rig.frames(count), count > 2 ** 16 ? 4 : 12);
    const held = await metric(rig.node, 'holdfast_flows ');
    if (held < count) throw new Error(`the table holds ${held} of ${count} flows`);
    record(`${grouped(count)} flows: CPU per packet, ns`, 'holdfast', cost - generatorCost);
    record(`${grouped(count)} flows: all maps, MiB`, 'holdfast', mapMebibytes(rig.node));
  }
  await rig.lab.stop();
};
