// The agent's choice of NAT mode, what it says about it, and the openings in a default-drop firewall.
import assert from 'node:assert/strict';
import { cpSync, existsSync } from 'node:fs';
import { join } from 'node:path';
import { test } from 'node:test';
import { metric } from '../lab/agent.ts';
import { eventually, Lab, scratchDirectory, tcp } from '../lab/index.ts';

const lab = await Lab.start({ nodes: 1 });
const [node] = lab.nodes;
const { holdfast } = node;
const [pod, outsider] = await Promise.all([
  lab.addPod('backend', node),
  lab.addOutsider('outsider'),
]);
const web = await lab.expose('web', { backends: [pod] });

const usesNetfilter = async () => (await metric(node, 'holdfast_nat_mode{mode="netfilter"}')) === 1;
const becomesNetfilter = () => eventually(async () => assert.equal(await usesNetfilter(), true));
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
const RULE = /nftables inet fw through, rule 2 \(ct status dnat accept\) depends on DNAT state/;

test('a firewall that appears switches the node, and everything names its rule', async () => {
  assert.equal(await usesNetfilter(), false);
  await node.nft(FIREWALL);
  await becomesNetfilter();
  assert.equal(await verdictOf(web.nodePort(node)), 'answered');

  assert.match(
    (await holdfast.cli('status')).stdout,
    new RegExp(`NAT +netfilter \\(--nat=auto\\)\nBecause +${RULE.source}`),
  );
  const { status, findings } = await doctor();
  assert.equal(status, 0);
  assert.match(findings[0].detail, RULE);
  await eventually(async () => {
    const items = await lab.controlPlane.api.list('/apis/events.k8s.io/v1/events');
    const events = items.filter(({ note }) => RULE.test(note));
    assert.deepEqual(
      events.map(({ type, reason }) => [type, reason]),
      [['Normal', 'NatModeChosen']],
    );
  });
});

test('a reload does not switch it back, and nor does a reboot that starts the agent first', async () => {
  await node.nft('delete table inet fw');
  await eventually(async () =>
    assert.match((await holdfast.nat()).reasons[0], /^kept for a while/),
  );
  assert.equal(await metric(node, 'holdfast_nat_switches_total'), 1);

  const disk = scratchDirectory('disk');
  cpSync(holdfast.stateDir, disk, { recursive: true });
  await holdfast.remove();
  cpSync(disk, holdfast.stateDir, { recursive: true });
  await holdfast.start();
  const { mode, reasons } = await holdfast.nat();
  assert.equal(mode, 'netfilter');
  assert.match(reasons[0], RULE);
});

test('with --nat=bpf the agent warns and stays ready, and doctor fails', async (t) => {
  await node.nft(FIREWALL);
  t.after(() => node.nft('delete table inet fw'));
  await startAfresh(['--nat=bpf']);
  assert.equal(await usesNetfilter(), false);
  const { status, findings } = await doctor();
  assert.equal(status, 1);
  assert.match(findings[0].detail, new RegExp(`${RULE.source}: with --nat=bpf, .*refused`));
  const said = await holdfast.cli('status');
  assert.equal(said.status, 0);
  assert.match(said.stdout, new RegExp(`Warning +${RULE.source}`));
  assert.equal(existsSync(join(holdfast.stateDir, 'netfilter-nat')), false);
});

test('a rule applies to a Service that is created after it, from its first packet', async (t) => {
  const rule = ['PREROUTING', '-t', 'raw', '-p', 'tcp', '--dport', '30777', '-j', 'DROP'];
  await node.run(['iptables-legacy', '-A', ...rule]);
  t.after(() => node.run(['iptables-legacy', '-D', ...rule]));
  await startAfresh();
  assert.equal((await holdfast.nat()).mode, 'bpf');

  const knocks = Array(8).fill(tcp(node.address.IPv4, 30777));
  const load = await outsider.startLoad(knocks, { timeoutMs: 10, intervalMs: 0 });
  const closed = await lab.expose('closed', {
    backends: [pod],
    ports: [{ name: 'tcp', protocol: 'TCP', port: 80, nodePort: 30777 }],
  });
  assert.deepEqual((await load.stop()).backends, {});
  assert.equal(await verdictOf(knocks[0]), 'dropped');
  assert.match(
    (await holdfast.nat()).reasons[0],
    /^iptables-legacy raw PREROUTING, rule 1 .*NodePort 30777/,
  );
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
    assert.equal(await verdictOf(web.nodePort(node)), 'answered');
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
      assert.match((await holdfast.nat()).reasons.join(), /policy drop/),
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
