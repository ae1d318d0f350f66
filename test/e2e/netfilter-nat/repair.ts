// The table after a change from outside, a restart or a switch of mode.
import assert from 'node:assert/strict';
import { test } from 'node:test';
import { metric, withoutLoss, withPins } from '../../lab/agent.ts';
import { waitFor } from '../../lab/index.ts';
import {
  addRules,
  agent,
  balancers,
  clients,
  clusterIPs,
  lab,
  NETFILTER,
  node,
  one,
  outsider,
  pod,
  reach,
  two,
  web,
} from './stage.ts';

const listTable = () => node.run(['nft', 'list', 'table', 'inet', 'holdfast']);
/** The order of a set's elements depends on a seed of the kernel's. */
const contentsOf = (listing) =>
  listing
    .split(/[\s,{}]+/)
    .sort()
    .join(' ');

test('a saved plain copy has no say beside the owned one', async () => {
  const [moved, deleted, filled, opened] = [
    await lab.expose('moved', { backends: [one] }),
    await lab.expose('deleted', { backends: [one] }),
    await lab.expose('filled'),
    await lab.expose('opened', { backends: [two], loadBalancerSourceRanges: ['192.0.2.0/24'] }),
  ];
  const tagged = await node.connect(moved.clusterIP('UDP'));
  const saved = await listTable();
  await moved.update({ backends: [two] });
  await filled.update({ backends: [two] });
  await opened.update({ loadBalancerSourceRanges: [] });
  await deleted.delete();
  await agent.stop();
  await node.nft(`delete table inet holdfast\n${saved}`);
  await node.run(['conntrack', '--flush']);

  assert.equal((await tagged.request()).backend, 'two');
  const targets = [moved, filled, opened].flatMap(balancers);
  for (const from of [pod, node]) {
    for (const unconnected of [false, true])
      assert.deepEqual(await reach(from, targets, { unconnected }), ['two']);
    assert.equal((await from.probe(deleted.clusterIP())).verdict, 'unreachable');
  }
  await agent.start();
});

test('the table is restored whatever is done to it', async () => {
  const whole = await listTable();
  const saved = await node.run(['nft', 'list', 'ruleset']);
  const damages = [
    'delete table inet holdfast',
    'flush chain inet holdfast translate',
    'insert rule inet holdfast prerouting accept',
    'add table inet holdfast { flags dormant; }',
    'add chain inet holdfast prerouting { policy drop; }',
    'add chain inet holdfast wall { type filter hook forward priority 0; policy drop; }',
    'flush map inet holdfast targets-ipv4',
    `add element inet holdfast node-lists-ipv4 { ${one.address.IPv4} . tcp . 8080 : e000:10 }`,
    'add element inet holdfast allowed-sources-ipv4 { 192.0.2.200 . tcp . 80 . 0.0.0.0/0 }',
    'delete table inet holdfast\nadd table inet holdfast\nadd set inet holdfast targets-ipv4 { type mark; }',
    `flush ruleset\n${saved}`,
  ];
  for (const damage of damages) {
    const repairs = await metric(node, 'holdfast_nat_table_repairs_total');
    await node.nft(damage);
    await waitFor(
      `a repair after ${damage.slice(0, 60)}`,
      async () => (await metric(node, 'holdfast_nat_table_repairs_total')) > repairs,
    );
    assert.equal(contentsOf(await listTable()), contentsOf(whole), damage);
  }
  assert.deepEqual(await reach(pod, clusterIPs(web)), ['far', 'near']);
});

test("a reload of someone else's large set costs no rebuild, even if its events are lost", async (t) => {
  const addresses = Array.from({ length: 50_000 }, (_, n) => `11.0.${n >> 8}.${n & 255}`);
  await addRules(t, 'set banned { type ipv4_addr; }');
  // A rebuild writes the rules anew, and so gives them other handles.
  const rules = () =>
    node.run(['nft', '--handle', 'list', 'chain', 'inet', 'holdfast', 'translate']);
  const before = await rules();
  process.kill(agent.daemon.pid, 'SIGSTOP');
  await node.nft(`flush set inet guest banned\nadd element inet guest banned { ${addresses} }`);
  process.kill(agent.daemon.pid, 'SIGCONT');
  await lab.synced();
  assert.equal(await rules(), before);
});

test('restarts and switches of mode lose nothing', async () => {
  const before = await listTable();
  await withoutLoss(clients, web, () => agent.restart('SIGKILL'));
  const withoutProbes = (listing) => contentsOf(listing.replace(/(127\.0\.0\.1|::1) \. \d+/g, ''));
  assert.equal(withoutProbes(await listTable()), withoutProbes(before));

  await withoutLoss(clients, web, async () => {
    for (const mode of ['bpf', 'netfilter']) {
      await agent.stop();
      await agent.start([`--nat=${mode}`]);
      assert.equal((await agent.nat()).mode, mode);
      assert.equal((await listTable()).includes('elements'), mode === 'netfilter');
      assert.equal(
        (await withPins(node, ({ tags }) => tags.dump())).length > 0,
        mode === 'netfilter',
      );
    }
  });
});

test("after a switch, the node's new connection may get a port that BPF NAT holds", async (t) => {
  const service = await lab.expose('clash', { backends: [two] });
  await agent.stop();
  await agent.start(['--nat=bpf']);
  const old = await outsider.connect(service.nodePort(node));
  await agent.stop();
  await agent.start(NETFILTER);
  await addRules(
    t,
    `chain post { type nat hook postrouting priority 50
      ct status dnat ip daddr ${two.address.IPv4} tcp dport 8080 snat ip to ${old.first.source}:${old.first.sourcePort}; }`,
  );
  assert.equal((await node.probe(service.clusterIP())).backend, 'two');
  assert.deepEqual(await old.request(), old.first);
});
