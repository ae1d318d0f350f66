import assert from 'node:assert/strict';
import { test } from 'node:test';
import fc from 'fast-check';
import { Network } from '../../../src/datapath/attach/network.ts';
import { FAST_HOLDS } from '../../../src/datapath/maps/layout.gen.ts';
import { planHolds } from '../../../src/node/holds/plan.ts';
import { holdsOfRules } from '../../../src/node/holds/rules.ts';
import { deviceFinder } from '../../../src/node/holds/scope.ts';
import { ACCEPT, CT_STATE, DROP, equals } from '../../../src/node/observe/rules/model.ts';
import { RETURN, transfer, varying } from '../../../src/node/observe/rules/model.ts';
import { assemble } from '../../../src/node/observe/rules/per-packet.ts';

const [UPLINK, BRIDGE, POD, VXLAN] = [2, 3, 4, 5];
const device = (index, rest) => ({ index, name: `d${index}`, framing: 'ethernet', ...rest });
const network = new Network(
  [
    device(UPLINK, {}),
    device(BRIDGE, { kind: 'bridge' }),
    device(POD, { kind: 'veth', master: BRIDGE, peerNetns: 1 }),
    device(VXLAN, { kind: 'vxlan' }),
  ],
  [],
);
const plan = (facts, despite = []) =>
  planHolds(
    {
      ...{ network, lowers: new Map(), xdpDevices: new Set(), ofRules: [], opaqueHooks: [] },
      ...{ captures: [], accounting: { isOn: false }, calico: { isPresent: false }, ...facts },
    },
    despite,
  );

const FIELDS = {
  protocol: [6n, 17n],
  daddr: [1n, 2n],
  dport: [80n, 81n],
  device: [BigInt(UPLINK), BigInt(VXLAN)],
  mark: [0n, 1n],
  ctState: [CT_STATE.established, CT_STATE.untracked],
};
const FLOWS = Object.entries(FIELDS).reduce(
  (flows, [field, values]) => flows.flatMap((flow) => values.map((v) => ({ ...flow, [field]: v }))),
  [{}],
);
const CHAINS = ['a', 'b', 'c'];
const LOG = { name: 'log', isPerPacket: true };

const steadyTest = fc
  .tuple(fc.constantFrom(...Object.keys(FIELDS)), fc.nat(1), fc.boolean())
  .map(([field, nth, negated]) => equals({ field }, FIELDS[field][nth], negated));
const perPacketStep = fc.constantFrom(LOG, varying('limit', true), varying('length', false));
const rulesOf = (chain) => {
  const later = CHAINS.slice(CHAINS.indexOf(chain) + 1);
  const transfers = later.flatMap((to) => [transfer('jump', to), transfer('goto', to)]);
  const step = fc.oneof({ arbitrary: steadyTest, weight: 4 }, perPacketStep);
  const verdict = fc.constantFrom(ACCEPT, DROP, RETURN, { name: 'mark' }, ...transfers);
  const rule = fc.tuple(fc.array(step, { maxLength: 3 }), verdict);
  return fc.array(
    rule.map(([steps, last]) => [...steps, last]),
    { maxLength: 4 },
  );
};
const rulesets = fc.record({
  chains: fc.record(Object.fromEntries(CHAINS.map((chain) => [chain, rulesOf(chain)]))),
  dropsByPolicy: fc.boolean(),
});

/** Every way that a packet of the flow can take, and whether it met a per-packet step on it. */
function* ways(chains, flow, chain, from = 0, met = false) {
  const steps = chains[chain][from];
  if (!steps) return yield { end: 'return', met };
  const rest = (hasMet) => ways(chains, flow, chain, from + 1, hasMet);
  let isTested = false;
  for (const step of steps.slice(0, -1)) {
    const { field, varies } = step.keys?.[0] ?? {};
    if (step === LOG || varies?.isStateful) met = true;
    if (varies) isTested = true;
    else if (field && (step.values.elements[0].ranges[0][0] === flow[field]) === step.negated)
      return yield* rest(met);
  }
  if (isTested) yield* rest((met = true));
  const { kind, chain: to } = steps.at(-1).verdict ?? {};
  if (!kind) return yield* rest(met);
  if (!to) return yield { end: kind, met };
  for (const way of ways(chains, flow, to, 0, met))
    yield* way.end === 'return' && kind === 'jump' ? rest(way.met) : [way];
}

async function holdsFor({ chains, dropsByPolicy }) {
  const rules = (chain) =>
    chains[chain].map((steps, at) => ({ chain, number: at + 1, ...assemble(steps) }));
  const table = {
    ...{ place: 't', families: ['IPv4'], sets: new Map() },
    bases: [{ name: 'a', hook: 'forward', priority: 0, type: 'filter', dropsByPolicy }],
    outlines: new Map(CHAINS.map((chain) => [chain, rules(chain)])),
  };
  const devicesOf = deviceFinder(network.interfaces);
  return plan({
    ofRules: await holdsOfRules([table], [], devicesOf),
  });
}

function covers({ traffic, protocol, address, ports, device: index }, flow) {
  return (
    (traffic.includes('answered') || flow.ctState !== CT_STATE.established) &&
    (!protocol || (protocol === 'TCP') === (flow.protocol === 6n)) &&
    (!address || (((0xffffn << 32n) | flow.daddr) & address.mask) === address.bits) &&
    (!ports || (ports[0] <= flow.dport && flow.dport <= ports[1])) &&
    (!index || BigInt(index) === flow.device)
  );
}

test('a flow is held if a packet of it can meet a per-packet step and be accepted', async () => {
  const seen = { held: 0, free: 0 };
  const property = fc.asyncProperty(rulesets, async (ruleset) => {
    const holds = await holdsFor(ruleset);
    for (const flow of FLOWS) {
      const isHeld = holds.some((hold) => covers(hold, flow));
      const mustBe = [...ways(ruleset.chains, flow, 'a')].some(
        ({ end, met }) => met && (end === 'accept' || (end === 'return' && !ruleset.dropsByPolicy)),
      );
      assert.ok(isHeld || !mustBe);
      if (mustBe) seen.held++;
      else if (!isHeld) seen.free++;
    }
  });
  await fc.assert(property, { seed: 1, numRuns: 1000 });
  assert.ok(seen.held > 5000 && seen.free > 5000, JSON.stringify(seen));
});

test('holds that do not fit are widened, and the others stay narrow', () => {
  const onPort = (port, traffic) => ({ reason: 'rules', cause: 'r', traffic, ports: [port, port] });
  const many = Array.from({ length: FAST_HOLDS }, (_, port) => onPort(port + 1, ['unanswered']));
  const holds = plan({ ofRules: [...many, onPort(999, ['answered'])] });
  assert.deepEqual(
    holds.map(({ traffic, ports }) => [traffic, ports]),
    [
      [['answered'], [999, 999]],
      [['unanswered'], undefined],
    ],
  );
});

test('a capture holds the flows whose packets it would miss', () => {
  const held = (index, seesAllProtocols = true, xdpDevices = new Set()) =>
    plan({ captures: [{ device: index, seesAllProtocols }], xdpDevices }).map((h) => h.device);
  assert.deepEqual(
    [undefined, POD, BRIDGE, VXLAN, UPLINK, 99].map((index) => held(index)),
    [[undefined], [POD], [POD], [VXLAN], [], []],
  );
  assert.deepEqual([held(UPLINK, false), held(UPLINK, true, new Set([UPLINK]))], [[2], [2]]);
});

test('accounting holds every flow, but under Calico only if something reads the counts', () => {
  const count = (accounting, calico, despite = []) =>
    plan({ accounting: { isOn: true, ...accounting }, calico }, despite).length;
  const calico = { isPresent: true };
  assert.deepEqual([count({}, {}), count({}, {}, ['accounting']), count({}, calico)], [1, 0, 0]);
  assert.equal(count({}, { ...calico, logsFlows: true }), 1);
  assert.equal(count({ hasFlowLogReader: true }, calico), 1);
  assert.equal(count({ hasEventListener: true }, calico), 1);
  assert.equal(count({ isOn: false, hasEventListener: true }, calico), 0);
});
