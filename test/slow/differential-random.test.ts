// Both proxies are given the same random cluster states. LAB_SEED=N picks other ones.
import assert from 'node:assert/strict';
import { test } from 'node:test';
import { compareProxies, randomState, setScene, ZONES } from '../lab/differential/index.ts';
import { Lab } from '../lab/index.ts';

const SERVICES = 30;
const firstSeed = Number(process.env.LAB_SEED ?? 1);
const seeds = [firstSeed, firstSeed + 1];

const lab = await Lab.start({ proxy: 'none' });
await Promise.all(lab.nodes.map((node, index) => node.register({ zone: ZONES[index] })));
const scene = await setScene(lab);
const services = await Promise.all(
  Array.from({ length: SERVICES }, (_, i) => lab.expose(`random-${i}`)),
);

for (const seed of seeds) {
  test(`Holdfast matches kube-proxy after a change to the state of seed ${seed}`, async () => {
    const [earlier, state] = [-seed, seed].map((each) => randomState(scene, services, each));
    const differences = await compareProxies(scene, state.cases, {
      async useKubeProxy() {
        await lab.useProxy('iptables');
        await state.apply();
      },
      async useHoldfast() {
        await lab.useProxy('holdfast');
        await earlier.apply();
        await state.apply();
      },
    });
    const involved = services.filter(({ name }) =>
      differences.some((line) => line.includes(` ${name},`)),
    );
    const objects = involved.map((service) => JSON.stringify(service.objects()));
    assert.equal(differences.length, 0, [...differences, ...objects].join('\n'));
  });
}
