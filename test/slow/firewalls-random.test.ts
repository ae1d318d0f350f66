// Under random firewalls, new and open connections must fare as they do under the real kube-proxy.
import assert from 'node:assert/strict';
import { test } from 'node:test';
import { setTimeout as sleep } from 'node:timers/promises';
import { FAST_LEASE_MS } from '../../src/datapath/maps/layout.gen.ts';
import { randomFirewalls } from '../lab/firewalls/random-rules.ts';
import { SERVER_PORT } from '../lab/index.ts';
import { freshPort, resultOf, startScene, waysTo } from '../lab/packets/ways.ts';
import { SERVICE_PORT } from '../lab/service.ts';

const SEED = Number(process.env.LAB_SEED ?? 1);
const COUNT = Number(process.env.LAB_FIREWALLS ?? 16);
/** Silence is believed only the second time, so that a busy machine is not taken for a rule. */
const TIMEOUTS_MS = [300, 900];

const scene = await startScene({ source: 'api', proxy: 'none' });
const { lab, node, clients, backends } = scene;
const services = [];
for (const name of ['local', 'remote', 'remote-host'])
  services.push(await lab.expose(name, { backends: [backends[name]] }));
const ways = services.flatMap((service) => {
  const usual = waysTo(scene, service);
  const toBalancer = usual.filter(({ name }) => name.includes('load balancer'));
  const fromOutside = (way) => ({ ...way, from: clients.outside, name: `outside, as ${way.name}` });
  return [...usual, ...toBalancer.map(fromOutside)];
});
const firewalls = randomFirewalls(SEED, COUNT, [
  SERVICE_PORT,
  SERVER_PORT,
  services[1].nodePortNumber,
]);

const socketOf = ({ target, unconnected }) => ({
  unconnected,
  localPort: target.protocol === 'UDP' ? freshPort() : undefined,
});

async function patiently(requests) {
  for (const [nth, timeoutMs] of TIMEOUTS_MS.entries()) {
    const result = resultOf(await requests[nth]({ timeoutMs }));
    if (result !== 'dropped') return result;
  }
  return 'dropped';
}

async function observe(firewall) {
  const open = await Promise.all(
    ways.map((way) =>
      Promise.all(TIMEOUTS_MS.map(() => way.from.connect(way.target, socketOf(way)))),
    ),
  );
  for (const { first } of open.flat()) assert.equal(first.verdict, 'answered');
  await firewall.apply(node);
  // The open connections are young. Legacy iptables sends no event that would end their leases.
  await sleep(FAST_LEASE_MS);
  const results = await Promise.all(
    ways.flatMap((way, nth) => {
      const probe = (options) => way.from.probe(way.target, { ...socketOf(way), ...options });
      return [
        patiently([probe, probe]).then((result) => [`new: ${way.name}`, result]),
        patiently(open[nth].map(({ request }) => request)).then((result) => [
          `open: ${way.name}`,
          result,
        ]),
      ];
    }),
  );
  await firewall.remove(node);
  await Promise.all(open.flat().map(({ close }) => close()));
  return Object.fromEntries(results);
}

await node.useProxy('nftables');
await lab.synced();
const expected = [];
for (const firewall of firewalls) expected.push(await observe(firewall));
await node.useProxy('holdfast');
await lab.synced();

test('the firewalls stop some requests and let others through', () => {
  const mixed = expected
    .map(Object.values)
    .filter((results) => results.includes('dropped') && new Set(results).size > 1);
  assert.ok(mixed.length >= COUNT / 4, `only ${mixed.length} of ${COUNT} do`);
});

for (const [nth, firewall] of firewalls.entries()) {
  test(`firewall ${nth} of seed ${SEED}`, async (t) => {
    const seen = await observe(firewall);
    const differences = Object.entries(expected[nth]).flatMap(([name, result]) =>
      seen[name] === result ? [] : `${name}: ${seen[name]}, not ${result}`,
    );
    if (differences.length > 0) t.diagnostic(firewall.text);
    assert.deepEqual(differences, []);
  });
}
