// The NAT mode that each network gets, and the changes that take too long for test/e2e.
import assert from 'node:assert/strict';
import { join } from 'node:path';
import { test } from 'node:test';
import { webWithClients, withoutLoss } from '../lab/agent.ts';
import { eventually, Lab, PROJECT_ROOT, run, scratchDirectory } from '../lab/index.ts';
import { startKubeProxy } from '../lab/migration.ts';

async function startLab(t, options) {
  const lab = await Lab.start(options);
  t.after(() => lab.stop());
  return lab;
}

const becomes = (node, mode, timeoutMs = 10_000) =>
  eventually(async () => assert.equal((await node.holdfast.nat()).mode, mode), { timeoutMs });

for (const [network, mode] of Object.entries({
  flannel: 'bpf',
  kindnet: 'bpf',
  gke: 'bpf',
  calico: 'netfilter',
  k3s: 'netfilter',
})) {
  test(`${network} gets ${mode} NAT`, async (t) => {
    const lab = await startLab(t, { network, nodes: 1, source: 'manifests' });
    const [node] = lab.nodes;
    await lab.expose('web', { backends: [await lab.addPod('backend', node)] });
    await node.holdfast.stop();
    await node.holdfast.start();
    const nat = await node.holdfast.nat();
    assert.equal(nat.mode, mode, JSON.stringify(nat));
  });
}

test('no request is lost as a rule comes and goes', async (t) => {
  const clients = await webWithClients(await startLab(t, { source: 'manifests' }));
  const { node, web } = clients;
  await withoutLoss(clients, web, async () => {
    await node.nft(`table ip host { chain early { type filter hook prerouting priority raw;
      ip saddr 203.0.113.9 ip daddr ${web.clusterIPs.IPv4} drop; }; }`);
    await becomes(node, 'netfilter');
  });
  await withoutLoss(clients, web, async () => {
    await node.nft('delete table ip host');
    await becomes(node, 'bpf', 60_000);
  });
});

test("someone else's tcx program on a pod's device, which no event announces", async (t) => {
  const lab = await startLab(t, { nodes: 1, source: 'manifests' });
  const [node] = lab.nodes;
  const pod = await lab.addPod('guarded', node);
  assert.equal((await node.holdfast.nat()).mode, 'bpf');

  const object = join(scratchDirectory('tcx'), 'other.o');
  const source = '__attribute__((section("tc"))) int other(void *skb) { return -1; }';
  await run(['clang-19', '-target', 'bpf', '-O2', '-xc', '-c', '-', '-o', object], {
    input: source,
  });
  const pin = join(node.holdfast.bpfRoot, 'other');
  await run(['bpftool', 'prog', 'load', object, pin]);
  const [{ ifindex }] = JSON.parse(await node.run(['ip', '-json', 'link', 'show', pod.device]));
  const attach = `import { addon } from '${PROJECT_ROOT}/dist/datapath/bpf/addon.js';
    addon.pin(await addon.linkCreate(addon.openPin('${pin}'), ${ifindex}, 47, 0), '${pin}-link');`;
  await node.run([process.execPath, '--input-type=module', '--eval', attach]);

  await becomes(node, 'netfilter');
  assert.match(
    (await node.holdfast.nat()).reasons[0],
    new RegExp(`^tcx program \\d+ on ${pod.device} egress`),
  );
});

for (const mode of ['nftables', 'iptables-legacy']) {
  test(`a kube-proxy (${mode}) that returns and goes is noticed from another PID namespace`, async (t) => {
    const [node] = (await startLab(t, { nodes: 1, proxy: 'none' })).nodes;
    const { holdfast, kubeProxy } = node;
    holdfast.program = [
      'unshare',
      '--pid',
      '--fork',
      '--mount-proc',
      '--kill-child',
      ...holdfast.program,
    ];
    const agent = holdfast.launch(['--v=3']);
    await agent.waitForOutput(/Watching for a return of kube-proxy/);

    await startKubeProxy(node, mode);
    await agent.waitForOutput(/kube-proxy has written rules again/);
    await agent.waitForOutput(/kube-proxy is running again/);
    assert.doesNotMatch(agent.output(), /Removed kube-proxy's leftovers/);
    await kubeProxy.stop();
    await eventually(() => assert.match(agent.output(), /Removed kube-proxy's leftovers/), {
      timeoutMs: 60_000,
    });
  });
}
