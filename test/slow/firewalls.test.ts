// The differential test on flannel nodes behind a real firewall, which denies by default.
import assert from 'node:assert/strict';
import { test } from 'node:test';
import { assertMatchesKubeProxy, nodeSocketCases, startScene } from '../lab/differential/index.ts';
import { everyWay } from '../lab/agent.ts';
import { startFirewalld, startUfw } from '../lab/firewalls/index.ts';
import { both, ControlPlane, eventually } from '../lab/index.ts';

const source = await ControlPlane.start();

/** Whether a balancer's health check gets through the firewall, in each family. */
function healthChecks({ node, clients }, service) {
  const ask = (address) =>
    clients.outside
      .get(
        `http://${address.includes(':') ? `[${address}]` : address}:${service.healthCheckNodePort}`,
      )
      .then(
        ({ status }) => status,
        () => 'blocked',
      );
  return Promise.all(both(node.address).map(ask));
}

for (const [name, start] of Object.entries({ firewalld: startFirewalld, ufw: startUfw })) {
  test(name, async (t) => {
    const { scene, table } = await startScene(t, { network: 'flannel', source });
    const { lab, node, clients } = scene;
    const [firewall] = await Promise.all(lab.nodes.map(start));
    await lab.resyncNetwork();
    const serviceNamed = (name) => table.find(({ service }) => service.name === name).service;

    // A NodePort that leads to a pod works, though it is not open. The node's own ports are closed.
    const rows = table.map((row) =>
      row.origin === 'outside' && row.frontend === 'nodePort' && row.policy === 'cluster'
        ? {
            ...row,
            allowed: { local: true, remote: true, 'local-host': name === 'firewalld' }[row.place],
          }
        : row,
    );
    const cases = [...rows, ...nodeSocketCases(scene, table)];
    await assertMatchesKubeProxy(t, scene, cases, { nat: 'netfilter' });

    await t.test('health checks pass or not as they do with kube-proxy', async () => {
      const service = serviceNamed('external-local-local');
      await lab.useProxy('iptables');
      // ufw's drop comes after kube-proxy's accept rule, but firewalld's is in a table of its own.
      const expected = name === 'ufw' ? [200, 200] : ['blocked', 'blocked'];
      await eventually(async () => assert.deepEqual(await healthChecks(scene, service), expected));
      await lab.useProxy('holdfast');
      assert.deepEqual(await healthChecks(scene, service), expected);
    });

    await t.test('old and new connections work after a reload', async () => {
      const service = serviceNamed('cluster-remote');
      const ways = everyWay((...way) => service.nodePort(node, ...way));
      const sockets = await Promise.all(ways.map((target) => clients.outside.connect(target)));
      await firewall.reload();
      await lab.resyncNetwork();
      for (const [index, target] of ways.entries()) {
        assert.equal((await sockets[index].request()).backend, 'remote');
        assert.equal((await clients.outside.probe(target)).backend, 'remote');
      }
      assert.equal((await node.holdfast.nat()).mode, 'netfilter');
    });
  });
}
