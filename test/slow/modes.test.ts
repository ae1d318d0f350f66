// The label holdfast.io/mode, beside a real kube-proxy.
import assert from 'node:assert/strict';
import { test } from 'node:test';
import { setTimeout as sleep } from 'node:timers/promises';
import { metric, webWithClients, withoutLoss } from '../lab/agent.ts';
import { eventually, Lab, run, waitFor } from '../lab/index.ts';

const OWN_PORTS = ['--probe-bind-address=127.0.0.1:10266'];
const lab = await Lab.start({ proxy: 'iptables' });
const clients = await webWithClients(lab);
const { pod, node, outsider, web } = clients;
const agent = node.holdfast;
const [one, two] = await Promise.all([lab.addPod('one', node), lab.addPod('two', lab.nodes[1])]);
const moving = await lab.expose('moving', { backends: [one] });

async function rollout() {
  const { stdout, stderr } = await agent.cli('status', '--json');
  assert.ok(stdout, stderr);
  const { ready, problems, rollout } = JSON.parse(stdout);
  return { ready, problems, ...rollout };
}

async function label(mode, expected = mode) {
  await lab.controlPlane.api.patch(
    { apiVersion: 'v1', kind: 'Node', metadata: { name: node.name } },
    { metadata: { labels: { 'holdfast.io/mode': mode } } },
  );
  await eventually(async () => assert.equal((await rollout()).mode, expected));
}

/** Everything that Holdfast could have put in a packet's way. */
async function footprint() {
  const parts = await Promise.all([
    node.run(['find', `${agent.bpfRoot}/holdfast`, '-path', '*/links/*']),
    run(['bpftool', 'cgroup', 'show', node.cgroup]),
    node.run(['ip', 'route', 'show', 'table', 'local', 'proto', 'static']),
    node
      .run(['nft', 'list', 'tables'])
      .then((tables) => tables.match(/.*holdfast.*/g)?.join() ?? ''),
  ]);
  return parts.join('');
}

async function events(reason) {
  const items = await lab.controlPlane.api.holdfastEvents();
  return items.filter((event) => (reason ? event.reason === reason : event.type === 'Warning'));
}

async function start(...flags) {
  await agent.stop();
  agent.launch([...OWN_PORTS, ...flags]);
  await eventually(async () => assert.deepEqual((await rollout()).problems, []));
}

test('shadow mode attaches nothing, and agrees with kube-proxy under churn', async () => {
  await start('--default-mode=shadow', '--nat=netfilter');
  assert.equal((await rollout()).mode, 'shadow');
  assert.equal(await footprint(), '');
  const load = await pod.startLoad([moving.clusterIP('TCP'), moving.clusterIP('UDP')], {
    intervalMs: 20,
  });
  await withoutLoss(clients, web, async () => {
    for (const backends of [[two], [one, two], [one], [two]]) await moving.update({ backends });
  });
  await load.stop();
  // A disagreement is reported only after a second look.
  await sleep(4500);
  const { agreements, disagreements, recentDisagreements } = await rollout();
  assert.deepEqual([recentDisagreements, disagreements], [[], '0']);
  assert.ok(Number(agreements) > 50, `only ${agreements} agreements`);
  assert.deepEqual(await events(), []);
});

test('shadow mode compares the connections that were open when it began', async () => {
  const [pooled, shrunk] = await Promise.all(
    ['pooled', 'shrunk'].map((name) => lab.expose(name, { backends: [two] })),
  );
  for (const service of [pooled, shrunk])
    await eventually(async () =>
      assert.equal((await pod.probe(service.clusterIP())).backend, 'two'),
    );
  const load = await pod.startLoad([pooled.clusterIP(), shrunk.clusterIP()], { hold: true });
  await load.advance(1);
  // Its connection outlives its backend's place in the Service, and is no disagreement.
  await shrunk.update({ backends: [one] });
  await start('--default-mode=shadow');
  await eventually(async () => {
    const { seenServices, comparedSeconds, kubeProxy } = await rollout();
    assert.deepEqual([seenServices.includes('default/pooled'), kubeProxy], [true, 'yes']);
    assert.ok(comparedSeconds > 0);
  });
  const { seenServices, recentDisagreements } = await rollout();
  assert.deepEqual([seenServices.includes('default/shrunk'), recentDisagreements], [false, []]);
  await load.stop();
});

test('a planted disagreement is reported with its Service', async (t) => {
  const plant = (rule) => node.nft(`add rule ip planted ${rule}`);
  await node.nft(`table ip planted {
    chain pre { type nat hook prerouting priority -150; }
    chain post { type nat hook postrouting priority 50; }
  }`);
  t.after(() => node.nft('delete table ip planted'));
  await plant(`pre ip daddr ${web.clusterIPs.IPv4} tcp dport 80 dnat to ${one.address.IPv4}:8080`);
  await plant(`post ip saddr ${pod.address.IPv4} ip daddr ${two.address.IPv4} masquerade`);
  await eventually(async () => {
    await Promise.all([pod.probe(web.clusterIP()), pod.probe(moving.clusterIP())]);
    const found = Object.fromEntries(
      (await rollout()).recentDisagreements.map((each) => [each.service, each.reason]),
    );
    assert.match(found['default/web'] ?? '', /sent it to 10\.244\.1\.\d+:8080, which is not among/);
    assert.match(found['default/moving'] ?? '', /masqueraded it, and Holdfast would not/);
  });
  const { body } = await node.get('http://127.0.0.1:10266/metrics');
  assert.match(body, /^holdfast_shadow_disagreements_total\{service="default\/web"\} [1-9]/m);
  await eventually(async () => {
    const names = (await events('ShadowDisagreement')).map(({ regarding }) => regarding.name);
    assert.deepEqual(names.sort(), ['moving', 'web']);
  });
});

for (const nat of ['bpf', 'netfilter']) {
  test(`no change of mode loses a request or a connection under ${nat} NAT`, async () => {
    await start('--default-mode=shadow', `--nat=${nat}`);
    await withoutLoss(clients, web, async () => {
      await label('active');
      assert.notEqual(await footprint(), '');
      await withoutLoss(clients, web, () => label('off'));
      assert.equal(await footprint(), '');
      await label('active');
      await label(null, 'shadow');
    });
  });
}

test('without kube-proxy a node goes on serving, and says why', async () => {
  await label('active');
  await node.kubeProxy.stop();
  await waitFor(
    'the take-over',
    async () => !(await node.run(['iptables-save', '-t', 'nat'])).includes('KUBE-SVC'),
  );
  await withoutLoss({ pod, node, outsider }, web, async () => {
    await label('of', 'active');
    await eventually(async () => assert.match((await rollout()).reason, /mode=of is ignored/));
    await label('off', 'active');
    await eventually(async () =>
      assert.match((await rollout()).reason, /still serving, because kube-proxy/),
    );
    assert.match((await agent.cli('status')).stdout, /^Because +still serving/m);
    assert.equal(await metric(node, 'holdfast_mode{mode="active"}'), 1);

    node.kubeProxy.launch();
    await eventually(async () => assert.equal((await rollout()).mode, 'off'));
  });
  assert.equal(await footprint(), '');
  await eventually(async () =>
    assert.notEqual((await node.get('http://127.0.0.1:10256/healthz')).headers.server, 'holdfast'),
  );
});

test('in shadow mode too, a node with no proxy at all is served, and says so', async () => {
  await label('shadow');
  const { stdout, stderr, status } = await agent.cli('callers', 'default/web');
  assert.deepEqual([status === 0, stdout], [false, '']);
  assert.match(stderr, /shadow/);

  await node.kubeProxy.remove();
  await eventually(async () => assert.equal((await rollout()).mode, 'active'));
  assert.equal((await pod.probe(web.clusterIP())).verdict, 'answered');
  const { body } = await node.get('http://127.0.0.1:10266/metrics');
  assert.match(body, /^holdfast_mode_reached 0$/m);
  assert.match((await rollout()).reason, /kube-proxy is not running/);
  assert.notDeepEqual(await events('ModeNotReached'), []);
});
