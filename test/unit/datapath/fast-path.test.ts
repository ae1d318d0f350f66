import assert from 'node:assert/strict';
import { test } from 'node:test';
import fc from 'fast-check';
import { type Interface, Network } from '../../../src/datapath/attach/network.ts';
import { type DeviceFacts, OFFLOADS, planDevices } from '../../../src/datapath/fastpath/devices.ts';
import { BypassFlags } from '../../../src/datapath/maps/layout.gen.ts';

const [UPLINK, BRIDGE, POD, VXLAN, TAP, IPIP] = [2, 3, 4, 5, 6, 7];
const { FROM, TO, TO_PEER, TO_XDP, TO_RAW, TO_ROUTED } = BypassFlags;
const device = (index, rest): Interface => ({
  index,
  name: `d${index}`,
  framing: 'ethernet',
  ...rest,
});
const network = new Network(
  [
    device(UPLINK, {}),
    device(BRIDGE, { kind: 'bridge' }),
    device(POD, { kind: 'veth', master: BRIDGE, peerNetns: 1 }),
    device(VXLAN, { kind: 'vxlan' }),
    device(TAP, { kind: 'tun' }),
    device(IPIP, { kind: 'ipip', framing: 'raw' }),
  ],
  [],
);
const hooks = [UPLINK, POD, VXLAN, TAP, IPIP].flatMap((target) =>
  ['ingress', 'egress'].map((point) => ({ mechanism: 'tcx', point, target })),
);

function plan({
  shaped = [],
  ingress = [],
  egress = [],
  asPrograms = false,
  plain = [],
  limitsGso = [],
  external = [],
}) {
  const some = { ingress: new Set(ingress), egress: new Set(egress) };
  const none = { ingress: new Set(), egress: new Set() };
  const vxlan = { port: 8472, sourcePorts: [100, 200], isPlain: true };
  return planDevices({
    network,
    hooks: [...hooks, { mechanism: 'xdp', point: 'native', target: UPLINK }],
    tc: {
      vxlans: new Map([[VXLAN, vxlan]]),
      external: new Set(external),
      lowers: new Map(),
      offloads: new Map(
        [UPLINK, BRIDGE, POD, VXLAN].map((index) => [index, plain.includes(index) ? [] : OFFLOADS]),
      ),
      limitsGso: new Set(limitsGso),
      shaped: new Set(shaped),
      filtered: asPrograms ? none : some,
    },
    foreignPrograms: asPrograms ? some : none,
    countsPeerRedirects: true,
  } as DeviceFacts);
}

test('on a bare node, every device of a known kind may be bypassed', () => {
  assert.deepEqual(plan({}), {
    flags: new Map([
      [UPLINK, FROM | TO | TO_XDP],
      [POD, FROM | TO | TO_PEER],
      [VXLAN, FROM | TO],
      [IPIP, FROM | TO | TO_RAW | TO_ROUTED],
    ]),
    tunnels: [
      { ifindex: VXLAN, port: 8472, lowestPort: 100, portCount: 100, offloadsChecksums: 1 },
    ],
  });
});

test('a tunnel whose outer headers come with each packet is left alone', () => {
  const { flags, tunnels } = plan({ external: [VXLAN, IPIP] });
  assert.deepEqual([[...flags.keys()], tunnels], [[UPLINK, POD], []]);
});

test('a device that does an offload’s work in software is never skipped', () => {
  assert.equal(plan({ plain: [POD] }).flags.get(POD), FROM | TO);
  assert.equal(plan({ limitsGso: [POD] }).flags.get(POD), FROM | TO);
  assert.equal(plan({ plain: [BRIDGE] }).flags.get(POD), FROM);
  assert.equal(plan({ plain: [BRIDGE, POD] }).flags.get(POD), FROM | TO);
  assert.equal(plan({ plain: [VXLAN] }).tunnels[0].offloadsChecksums, 0);
});

test('no qdisc, filter or program is ever bypassed', () => {
  const devices = fc.subarray([UPLINK, BRIDGE, POD, VXLAN]);
  const nodes = fc.record({
    shaped: devices,
    ingress: devices,
    egress: devices,
    asPrograms: fc.boolean(),
  });
  const property = fc.property(nodes, (node) => {
    const { flags, tunnels } = plan(node);
    const any = [...node.shaped, ...node.ingress, ...node.egress];
    for (const index of node.ingress) assert.equal(flags.get(index) & FROM, 0);
    for (const index of node.egress) assert.equal(flags.get(index) & (TO | TO_PEER | TO_XDP), 0);
    for (const index of node.shaped) assert.equal(flags.get(index) & (TO_PEER | TO_XDP), 0);
    assert.equal(flags.has(POD), !any.includes(BRIDGE));
    assert.equal(tunnels.length, any.includes(VXLAN) ? 0 : 1);
  });
  fc.assert(property, { seed: 1 });
});
