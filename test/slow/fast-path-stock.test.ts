// The rules that common CNIs and firewalls write by themselves leave the fast path on.
import assert from 'node:assert/strict';
import { test } from 'node:test';
import { crossings, speedUp, talkOn } from '../lab/fast-path/index.ts';
import { startFirewalld, startUfw } from '../lab/firewalls/index.ts';
import { eventually, FAMILIES, Lab, TRANSPORTS } from '../lab/index.ts';

for (const [name, network, startFirewall] of [
  ['Calico with a policy', 'calico-vxlan'],
  ['k3s with a policy', 'k3s'],
  ['EKS', 'aws-vpc'],
  ['kindnet', 'kindnet'],
  ['flannel behind firewalld', 'flannel', startFirewalld],
  ['flannel behind ufw', 'flannel', startUfw],
]) {
  test(name, async (t) => {
    const lab = await Lab.start({ source: 'manifests', nodes: 1, network });
    t.after(() => lab.stop());
    const [node] = lab.nodes;
    const [client, server] = [await lab.addPod('client', node), await lab.addPod('server', node)];
    const service = await lab.expose('web', { backends: [server] });
    if (name.endsWith('policy')) await lab.isolate(server, { ingress: [client] });
    if (network === 'calico-vxlan') await node.sysctl({ 'net.netfilter.nf_conntrack_acct': 1 });
    await startFirewall?.(node);
    await lab.resyncNetwork();

    for (const [i, protocol] of TRANSPORTS.entries()) {
      const connection = await client.connect(service.clusterIP(protocol, FAMILIES[i]));
      await speedUp([node], talkOn(connection), protocol);
    }
    const ask = (protocol) => async (count) => {
      while (count-- > 0) await client.probe(service.clusterIP(protocol));
    };
    await eventually(async () => {
      assert.ok((await crossings([node], ask('TCP')))[0] < 4.5);
      assert.ok((await crossings([node], ask('UDP')))[0] < 1.5);
    });
    const { datapath } = JSON.parse((await node.holdfast.cli('status', '--json')).stdout);
    // k3s logs a pod's new packets, and ufw all that flannel then accepts. One-way streams stay new.
    const expected = startFirewall === startUfw ? /^one-way/ : /^one-way.* of /;
    const wide = (datapath.fastPathHolds ?? []).filter(
      ({ flows }) => !expected.test(flows) && !/^short .* on port/.test(flows),
    );
    assert.deepEqual(wide, []);
  });
}
