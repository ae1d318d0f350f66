// Deleting stale UDP entries, against the kernel's conntrack.
import assert from 'node:assert/strict';
import { test } from 'node:test';
import { deleteEntries, listUdpEntries } from '../../src/datapath/netlink/conntrack-udp.ts';
import { run } from '../lab/index.ts';

const FLOW = '-p udp -s 10.244.1.5 --sport 4000 -d 10.96.0.10 --dport 53';
const conntrack = (line) => run(['conntrack', ...line.split(' ')]);

async function listed() {
  const entries = [];
  for await (const page of listUdpEntries('IPv4', new Set([53]))) entries.push(...page);
  return entries;
}

async function entryTo(backend) {
  await conntrack(`--create ${FLOW} --timeout 600 --dst-nat ${backend}`);
  return (await listed())[0];
}

test('a flow that has moved since it was listed keeps its entry, even under the old id', async () => {
  const stale = await entryTo('10.244.2.6');
  await conntrack(`--delete ${FLOW}`);
  const current = await entryTo('10.244.2.7');

  deleteEntries([{ ...stale, id: current.id }]);
  assert.deepEqual(await listed(), [current]);
  deleteEntries([current]);
  assert.deepEqual(await listed(), []);
});
