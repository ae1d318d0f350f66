// Netfilter NAT on the guest's kernel, over the devices that uplinks.ts leaves.
import assert from 'node:assert/strict';
import { test } from 'node:test';
import { addRoutes, eventually, FAMILIES } from '../../lab/index.ts';
import { joinDirectly } from '../../lab/networks/style.ts';
import { assertResult } from '../../lab/packets/ways.ts';
import { checkFlushes } from './flushes.ts';
import { encryptBetween, watchWire } from './ipsec.ts';
import { checkSctp, far, hold, lab, near, node1, node2, pod1, pod2 } from './scene.ts';
import { natStatus, SERIES, SLOWLY, waysVia } from './scene.ts';

/** Filters that allow every packet, and end the chain. They sit where the EKS policy agent's do. */
async function addFinalFilters({ node, device }) {
  await node.run(['tc', 'qdisc', 'replace', 'dev', device, 'clsact']);
  for (const hook of ['ingress', 'egress']) {
    const place = ['dev', device, hook, 'priority', '1', 'handle', '1'];
    await node.run(['tc', 'filter', 'add', ...place, 'bpf', 'da', 'bytecode', '1,6 0 0 0']);
  }
}

async function checkFrom(pod) {
  const ways = waysVia(node1, pod, far).filter(({ host }) => host === pod);
  await eventually(async () => {
    for (const { target } of ways)
      assertResult(await pod.probe(target, { timeoutMs: 5000 }), 'pod2', JSON.stringify(target));
  });
}

let early;

test('open connections survive the change to netfilter NAT, and new ones use it', async () => {
  const held = [
    await hold(waysVia(node1, pod1, far), pod2),
    await hold(waysVia(node1, pod1, near), pod1),
  ];
  await node1.holdfast.stop();
  early = await lab.addPod('early', node1, { serve: false });
  await addFinalFilters(early);
  await node1.holdfast.start(['--take-over=off', '--max-flows=4096']);
  assert.equal(natStatus().mode, 'netfilter');
  for (const { check } of held) await check();
  for (const { close } of held) await close();

  const translated = await node1.run(['conntrack', '--dump', '--dst-nat']);
  for (const family of FAMILIES) {
    assert.ok(translated.includes(`src=${pod1.address[family]} dst=${far.clusterIPs[family]} `));
  }
});

test('real SCTP associations pass through netfilter NAT', async () => {
  // No more IPIP: the pods' MTU leaves no room for its header.
  await Promise.all([joinDirectly(node1, node2), joinDirectly(node2, node1)]);
  await checkSctp();
});

test('flushes and reloads stop nothing, and the keeper answers for a dead agent', checkFlushes);

test("a filter that ends the chain, attached before Holdfast's", () => checkFrom(early));

test("a filter that ends the chain, attached after Holdfast's", async () => {
  // A pod that is added under a running agent first dials the router, which must be able to answer.
  await lab.router.ip(...addRoutes(node1.podCidrs, node1.address));
  const late = await lab.addPod('late', node1, { serve: false });
  await addFinalFilters(late);
  await checkFrom(late);
});

test('IPsec carries in ESP what it does under kube-proxy', async () => {
  await node1.holdfast.stop();
  await encryptBetween(node1, node2);
  const readWire = await watchWire(lab.router);
  const ways = waysVia(node1, pod1, far);
  const observe = async () => {
    await readWire();
    const seen = await Promise.all(
      ways.map(async ({ name, host, target }) => {
        const outcome = await host.probe(target, SLOWLY);
        assertResult(outcome, 'pod2', name);
        return `${name}: from ${outcome.source}`;
      }),
    );
    const { esp, clear } = await readWire();
    assert.equal(clear, 0, 'packets in clear');
    assert.ok(esp >= 2 * ways.length, `only ${esp} ESP packets`);
    return seen;
  };

  await node1.holdfast.start(['--take-over=off', '--max-flows=4096']);
  const holdfast = await observe();

  // This is no test of the kernel's age, so one series is enough.
  for (const kubeProxyMode of SERIES === '6.1' ? ['iptables', 'nftables'] : []) {
    await node1.useProxy(kubeProxyMode);
    await lab.synced();
    assert.deepEqual(holdfast, await observe(), kubeProxyMode);
  }
});
