import type { Measure } from '../measure.ts';
import { Rig } from './rig.ts';

export const forwarding: Measure = {
  title: 'Node CPU per forwarded NodePort packet',
  unit: 'ns',
  method:
    '64-byte UDP frames over veth, 1,024 established flows, routed network, best of 12 bursts. ' +
    'The generator’s own cost, taken in each round with no proxy, is subtracted.',

  async start() {
    const rig = await Rig.start();
    let generatorCost = 0;
    return {
      async beginRound() {
        generatorCost = await rig.generatorCost();
        console.error(`  the generator alone: ${generatorCost.toFixed(0)} ns`);
      },
      sample: async (contender) => (await rig.forwardingCost(contender)) - generatorCost,
      stop: () => rig.stop(),
    };
  },
};
