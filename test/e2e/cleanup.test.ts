// `holdfast cleanup kube-proxy`, on what the real kube-proxy leaves behind.
import assert from 'node:assert/strict';
import { test } from 'node:test';
import { FAMILIES, Lab } from '../lab/index.ts';
import { MODES, startKubeProxy } from '../lab/migration.ts';

const lab = await Lab.start({ proxy: 'none', nodes: 0 });
const outsider = await lab.addOutsider('outsider');
const web = await lab.expose('web', { backends: [outsider], externalTrafficPolicy: 'Local' });
await lab.expose('empty');

async function nodeWithLeftovers(mode, whileRunning = async () => {}) {
  const node = await lab.addNode();
  // The hard case is a node where nothing but kube-proxy uses NAT.
  await node.nft('delete table inet cni');
  await startKubeProxy(node, mode);
  await whileRunning(node);
  await node.kubeProxy.stop();
  return node;
}

async function cleanUp(node, ...flags) {
  const { status, stdout, stderr } = await node.holdfast.cli(
    'cleanup',
    'kube-proxy',
    '--json',
    ...flags,
  );
  assert.equal(status, 0, stderr);
  return JSON.parse(stdout);
}

async function saved(node, tool) {
  const lines = (await node.run([`${tool}-save`])).split('\n');
  return lines
    .filter((line) => /^(-A|:\S+ -)/.test(line))
    .map((line) => line.replace(/ - \[.*/, ''));
}
const kubeChains = (lines) => lines.filter((line) => line.startsWith(':KUBE-')).sort();

for (const mode of MODES) {
  test(`${mode}: the rules go and open connections live on`, async () => {
    let connections;
    const node = await nodeWithLeftovers(mode, async (node) => {
      const { status, stderr } = await node.holdfast.cli('cleanup', 'kube-proxy');
      assert.equal(status, 6);
      assert.match(stderr, /kube-proxy is running \(it listens on 127.0.0.1:10256\)/);
      connections = await Promise.all(
        FAMILIES.map((family) => node.connect(web.clusterIP('TCP', family))),
      );
    });

    const other = mode === 'nftables' ? 'iptables' : 'nftables';
    assert.deepEqual(await cleanUp(node, `--mode=${other}`), []);
    const planned = await cleanUp(node, '--dry-run');
    assert.equal((await node.probe(web.clusterIP())).verdict, 'answered');
    const done = await cleanUp(node);
    assert.deepEqual(
      done.map(({ what }) => what),
      planned.map(({ what }) => what),
    );

    for (const connection of connections)
      assert.equal((await connection.request()).verdict, 'answered');
    assert.equal((await node.probe(web.clusterIP())).verdict, 'unreachable');
    assert.deepEqual(
      (await cleanUp(node)).filter(({ action }) => action !== 'kept'),
      [],
    );
    if (mode === 'nftables') {
      assert.doesNotMatch(await node.run(['nft', 'list', 'tables']), /kube-proxy/);
    } else {
      const kept = [':KUBE-FIREWALL', ':KUBE-MARK-MASQ', ':KUBE-POSTROUTING'];
      assert.deepEqual(kubeChains(await saved(node, mode)), kept);
      assert.deepEqual(kubeChains(await saved(node, mode.replace('ip', 'ip6'))), kept);
    }
  });
}

for (const tool of ['iptables-legacy', 'iptables-nft']) {
  test(`${tool}: other people's rules stay, and so do the accepts of a closed host`, async () => {
    const node = await nodeWithLeftovers(tool);
    const foreign = {
      mangle: [':KUBE-IPTABLES-HINT', ':KUBE-KUBELET-CANARY'],
      nat: [
        ':KUBE-HOSTPORTS',
        ':KUBE-MARK-DROP',
        ':MINE',
        '-A KUBE-HOSTPORTS -j KUBE-MARK-MASQ',
        '-A MINE -j KUBE-SERVICES',
      ],
      filter: [
        ':KUBE-ROUTER-FORWARD',
        '-A FORWARD -j KUBE-ROUTER-FORWARD',
        '-A INPUT -p tcp -m tcp --dport 23 -m comment --comment "not -j KUBE-SERVICES \\"really\\"" -j DROP',
      ],
    };
    const input = Object.entries(foreign)
      .flatMap(([table, lines]) => [
        `*${table}`,
        ...lines.map((line) => line.replace(/^:.*/, '$& - [0:0]')),
        'COMMIT\n',
      ])
      .join('\n');
    await node.run([`${tool}-restore`, '--noflush'], { input });
    await node.run([tool, '--policy', 'FORWARD', 'DROP']);

    await cleanUp(node);
    const after = await saved(node, tool);
    for (const line of Object.values(foreign).flat()) assert.ok(after.includes(line), line);
    const targetsIn = (chain) =>
      after.filter((line) => line.startsWith(`-A ${chain} `)).map((line) => line.split(' ').at(-1));
    assert.deepEqual(targetsIn('FORWARD'), ['KUBE-FORWARD', 'KUBE-ROUTER-FORWARD']);
    assert.deepEqual(targetsIn('KUBE-FORWARD'), ['ACCEPT', 'ACCEPT']);
    assert.deepEqual(targetsIn('KUBE-NODEPORTS'), ['ACCEPT', 'ACCEPT']);
    assert.deepEqual(targetsIn('KUBE-SERVICES'), []);
    assert.deepEqual(targetsIn('PREROUTING'), []);
  });
}

test("ipvs: the device and kube-proxy's ipsets go, and other sets stay", async () => {
  const node = await lab.addNode();
  await node.ip('link add kube-ipvs0 type bridge', 'address add 10.96.0.1/32 dev kube-ipvs0');
  const sets = [
    'KUBE-CLUSTER-IP hash:ip,port',
    'KUBE-LOOP-BACK hash:ip,port,ip',
    'KUBE-SRC-ABC hash:ip',
  ];
  await node.run(['ipset', 'restore'], { input: sets.map((set) => `create ${set}\n`).join('') });
  const rules = `*nat
:KUBE-NODE-PORT - [0:0]
:KUBE-POSTROUTING - [0:0]
:KUBE-SERVICES - [0:0]
-A PREROUTING -m comment --comment "kubernetes service portals" -j KUBE-SERVICES
-A KUBE-SERVICES -m set --match-set KUBE-CLUSTER-IP dst,dst -j ACCEPT
-A KUBE-POSTROUTING -m set --match-set KUBE-LOOP-BACK dst,dst,src -j MASQUERADE
-A KUBE-POSTROUTING -m mark --mark 0x4000/0x4000 -j MASQUERADE
COMMIT
`;
  await node.run(['iptables-nft-restore'], { input: rules });

  assert.deepEqual(await cleanUp(node, '--mode=iptables'), []);
  await cleanUp(node, '--mode=ipvs');
  assert.equal(await node.run(['ipset', 'list', '-name']), 'KUBE-SRC-ABC\n');
  assert.doesNotMatch(await node.ip('link show'), /kube-ipvs0/);
  assert.deepEqual(await saved(node, 'iptables-nft'), [
    ':KUBE-POSTROUTING',
    '-A KUBE-POSTROUTING -m mark --mark 0x4000/0x4000 -j MASQUERADE',
  ]);
});
