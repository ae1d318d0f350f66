// Going back to kube-proxy on a live node, with every request counted.
import assert from 'node:assert/strict';
import { test } from 'node:test';
import { setTimeout as sleep } from 'node:timers/promises';
import { Lab } from '../lab/index.ts';
import { startKubeProxy } from '../lab/migration.ts';

const lab = await Lab.start({ proxy: 'none', nodes: 1 });
const remote = await lab.addPod('remote', lab.nodes[0]);

test('uninstall loses no request from a port that an idle flow still has', async (t) => {
  const node = await lab.addNode();
  const { holdfast, kubeProxy } = node;
  t.after(() => Promise.all([holdfast.kill(), kubeProxy.kill()]));
  const pod = await lab.addPod(`client-${node.name}`, node);
  const web = await lab.expose(`web-${node.name}`, { backends: [remote] });
  await holdfast.start(['--conntrack-udp-timeout=10m']);
  await startKubeProxy(node, 'nftables');

  const ports = Array.from({ length: 4000 }, (_, i) => 20_000 + i);
  const ask = async (localPort) => {
    const { verdict } = await pod.probe(web.clusterIP('UDP'), { localPort });
    assert.equal(verdict, 'answered', `from port ${localPort}`);
  };
  for (const port of ports) await ask(port);
  await holdfast.stop();

  // Each port is used once more, so some meet their old flow while only some hooks are gone.
  const uninstall = node.spawn([
    ...holdfast.program,
    'uninstall',
    `--bpf-root=${holdfast.bpfRoot}`,
  ]);
  let exit;
  void uninstall.exited().then((result) => (exit = result));
  for (const port of ports) {
    if (exit) break;
    await ask(port);
    await sleep(5);
  }
  assert.equal((await uninstall.exited()).status, 0, uninstall.output());
});
