import assert from 'node:assert/strict';
import { test } from 'node:test';
import { eventually } from '../lab/index.ts';
import { expect, HOSTS, POD_VETH, Rig } from './rig.ts';
import { answerTo, type End, type Segment } from './wire.ts';

const { pod, near, service } = HOSTS.IPv4;
const frontend: End = [service, 80];
const backend: End = [near, 8080];
const synFrom = (port: number): Segment => ({ protocol: 'TCP', from: [pod, port], to: frontend });

async function rigWithService(maxFlows?: number) {
  const rig = await Rig.load(maxFlows);
  await rig.expose({ protocol: 'TCP', frontend, backends: [backend] });
  return rig;
}

function expectAnswered(rig: Rig, syn: Segment) {
  expect(rig.egress(POD_VETH, answerTo({ ...syn, to: backend })), 'next', answerTo(syn));
}

async function counted(rig: Rig) {
  return (await rig.tables.flow_pairs.dump()).filter(({ value }) => value.count !== 0n);
}

async function keysCounted(rig: Rig) {
  return (await counted(rig)).reduce((sum, { value }) => sum + Number(value.count), 0);
}

test('the filter counts every key, through replacement, eviction and expiry', async () => {
  const rig = await Rig.load(16);
  const id = await rig.expose({ protocol: 'UDP', frontend, backends: [backend] });
  const send = (port: number) => rig.ingress(POD_VETH, { ...synFrom(port), protocol: 'UDP' });
  for (let port = 40_000; port < 40_040; port++) send(port);
  assert.deepEqual([rig.count('FLOW_EVICTED'), await keysCounted(rig)], [24, 32]);

  await rig.expose({ protocol: 'UDP', frontend, backends: [[HOSTS.IPv4.far, 8080]], id });
  send(40_039);
  assert.equal(rig.count('FLOW_MOVED'), 1);
  assert.equal(await keysCounted(rig), await rig.tupleCount());

  rig.configure({ udpSeconds: 0 });
  rig.startExpiry();
  await eventually(async () => assert.deepEqual(await counted(rig), []));
  assert.equal(await rig.tupleCount(), 0);
});

test('a filter that was cleared from outside hides no later flow', async () => {
  const rig = await rigWithService(1);
  rig.ingress(POD_VETH, synFrom(40_000));
  for (const { key } of await counted(rig)) rig.tables.flow_pairs.set(key, { count: 0n });
  rig.ingress(POD_VETH, synFrom(40_001));
  assert.equal(rig.count('FLOW_EVICTED'), 1);
  expectAnswered(rig, synFrom(40_001));
});
