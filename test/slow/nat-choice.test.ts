// The NAT mode, what the agent says about it, and the openings in a default-drop firewall.
import assert from 'node:assert/strict';
import { test } from 'node:test';
import { metric } from '../lab/agent.ts';
import { eventually, Lab, tcp } from '../lab/index.ts';

const lab = await Lab.start({ nodes: 1 });
const [node] = lab.nodes;
const { holdfast } = node;
const [pod, outsider] = await Promise.all([
  lab.addPod('backend', node),
  lab.addOutsider('outsider'),
]);
const web = await lab.expose('web', { backends: [pod] });

const usesNetfilter = async () => (await metric(node, 'holdfast_nat_mode{mode="netfilter"}')) === 1;
const verdictOf = async (target) => (await outsider.probe(target, { timeoutMs: 500 })).verdict;
async function startAfresh(flags = []) {
  await holdfast.remove();
  await holdfast.start(flags);
}
async function doctor() {
  const { status, stdout } = await holdfast.cli('doctor', '--json', `--cgroup-root=${node.cgroup}`);
  return { status, findings: JSON.parse(stdout).filter(({ check }) => check === 'firewall') };
}

const FIREWALL = `table inet fw { chain through { type filter hook forward priority 10;
  ct state established,related accept; ct status dnat accept; ip saddr 10.244.0.0/16 accept; reject; }; }`;
const CHAIN = 'nftables inet fw through can drop packets';

async function eventsNaming(text) {
  const items = await lab.controlPlane.api.holdfastEvents();
  return items.filter(({ note }) => note.includes(text)).map(({ type, reason }) => [type, reason]);
}

test('a node gets netfilter NAT, whatever its rules', async (t) => {
  assert.equal(await usesNetfilter(), true);
  assert.match((await holdfast.cli('status')).stdout, /NAT +netfilter \(--nat=auto\)/);
  await eventually(async () =>
    assert.deepEqual(await eventsNaming('the kernel has nftables NAT'), [
      ['Normal', 'NatModeChosen'],
    ]),
  );

  await node.nft(FIREWALL);
  t.after(() => node.nft('delete table inet fw'));
  assert.equal((await outsider.probe(web.nodePort(node))).verdict, 'answered');
  assert.deepEqual(
    (await doctor()).findings.map(({ status }) => status),
    ['ok'],
  );
  assert.equal(await metric(node, 'holdfast_nat_switches_total'), 0);
});

test('with --nat=bpf the agent names a chain that can drop and stays ready, and doctor fails', async (t) => {
  await holdfast.stop();
  await holdfast.start(['--nat=bpf']);
  assert.equal(await usesNetfilter(), false);
  assert.equal(await metric(node, 'holdfast_nat_switches_total'), 1);
  assert.equal(await metric(node, 'holdfast_nat_dependencies'), 0);

  await node.nft(FIREWALL);
  t.after(() => node.nft('delete table inet fw'));
  await eventually(async () =>
    assert.deepEqual(await eventsNaming(CHAIN), [['Warning', 'HostRulesAffected']]),
  );
  const { status, findings } = await doctor();
  assert.equal(status, 1);
  assert.match(findings[0].detail, new RegExp(`^${CHAIN}: with --nat=bpf`));
  const said = await holdfast.cli('status');
  assert.equal(said.status, 0);
  assert.match(said.stdout, new RegExp(`Warning +${CHAIN}`));
  assert.equal(await metric(node, 'holdfast_nat_dependencies'), 1);
});

test('a rule applies to a Service that is created after it, from its first packet', async (t) => {
  const rule = ['PREROUTING', '-t', 'raw', '-p', 'tcp', '--dport', '30777', '-j', 'DROP'];
  await node.run(['iptables-legacy', '-A', ...rule]);
  t.after(() => node.run(['iptables-legacy', '-D', ...rule]));
  await startAfresh();

  const knocks = Array(8).fill(tcp(node.address.IPv4, 30777));
  const load = await outsider.startLoad(knocks, { timeoutMs: 10, intervalMs: 0 });
  const closed = await lab.expose('closed', {
    backends: [pod],
    ports: [{ name: 'tcp', protocol: 'TCP', port: 80, nodePort: 30777 }],
  });
  assert.deepEqual((await load.stop()).backends, {});
  assert.equal(await verdictOf(knocks[0]), 'dropped');
  await closed.delete();
});

for (const tool of ['iptables-nft', 'iptables-legacy']) {
  test(`${tool}: a default-drop firewall is opened as by kube-proxy, and no further`, async (t) => {
    const load = (policy, ...rules) =>
      node.run([`${tool}-restore`], {
        input: ['*filter', `:INPUT ${policy}`, `:FORWARD ${policy}`, ...rules, 'COMMIT', ''].join(
          '\n',
        ),
      });
    const close = () =>
      load(
        'DROP',
        '-A INPUT -i lo -j ACCEPT',
        '-A INPUT -m conntrack --ctstate ESTABLISHED -j ACCEPT',
      );
    t.after(() => load('ACCEPT'));
    await close();
    await startAfresh();
    assert.equal((await outsider.probe(web.nodePort(node))).verdict, 'answered');
    assert.notEqual(await verdictOf(tcp(node.address.IPv4, 10256)), 'answered');

    const local = await lab.expose(`local-${tool}`, {
      backends: [pod],
      externalTrafficPolicy: 'Local',
    });
    const health = () => outsider.get(`http://${node.address.IPv4}:${local.healthCheckNodePort}/`);
    await eventually(async () => assert.equal((await health()).status, 200));
    assert.equal(
      await verdictOf(local.nodePort(node)),
      'dropped',
      'it is not masqueraded, so has no mark',
    );

    await close();
    await eventually(async () => assert.equal((await health()).status, 200));
    await local.delete();
    await eventually(async () => assert.doesNotMatch(await node.run([`${tool}-save`]), /--dport/));

    await startAfresh(['--proxy-mode=nftables']);
    await close();
    await eventually(async () =>
      assert.match((await holdfast.nat()).reasons.join(), /filter FORWARD can drop/),
    );
    assert.doesNotMatch(await node.run([`${tool}-save`]), /HOLDFAST/);
  });
}

test("Calico's nftables mode keeps the sign that it goes by, and the operator is told", async () => {
  await holdfast.remove();
  await node.nft(
    'table ip calico {}\ntable ip kube-proxy { chain services { ip daddr 10.96.0.1 drop; }; }',
  );
  const agent = holdfast.launch();
  await agent.waitForOutput(/Calico uses nftables.*nftablesMode[^]*Removed kube-proxy's leftovers/);
  assert.match(
    await node.run(['nft', 'list', 'table', 'ip', 'kube-proxy']),
    /^table ip kube-proxy {\s+chain holdfast-placeholder {\s+}\s+}\s+$/,
  );
  assert.match((await holdfast.cli('cleanup', 'kube-proxy', '--dry-run')).stdout, /Found nothing/);
});
