// Which rules hold the fast path back, and for which flows. The real tools write them, and the
// real kernel gives them back.
import assert from 'node:assert/strict';
import { afterEach, test } from 'node:test';
import { eventually, run } from '../lab/index.ts';
import { Network } from '../../src/datapath/attach/network.ts';
import { encodeHold, reportOf } from '../../src/datapath/fastpath/holds.ts';
import { listInterfaces } from '../../src/datapath/netlink/interfaces.ts';
import { HoldFinder } from '../../src/node/holds/finder.ts';
import { RuleReader } from '../../src/node/observe/rules/reader.ts';
import { readTrafficControl } from '../../src/node/observe/tc.ts';

await run(['ip', '-batch', '-'], {
  input: `link add br0 index 50 type bridge
    link add pod1 index 51 master br0 type veth peer name other1 index 61
    link add pod2 index 52 type veth peer name other2 index 62
    link add tunnel index 53 type vxlan id 1 dstport 8472\n`,
});
const network = new Network(await listInterfaces(), []);
const tc = await readTrafficControl();

const nft = (script) => run(['nft', '--file', '-'], { input: script });
afterEach(() => nft('flush ruleset'));

/** A rule about byte counts turns accounting on for good. */
async function holds(reader = new RuleReader()) {
  const sources = { network, tc, hooks: [], hooksWithBpf: 0, tables: await reader.read() };
  return (await new HoldFinder(['accounting']).find(sources)).map((hold) =>
    reportOf(encodeHold(hold)),
  );
}
const isShort = ({ flows }) => /^short (?!.*one-way)/.test(flows);
const heldFlows = async () => (await holds()).flatMap((hold) => (isShort(hold) ? [] : hold.flows));
const heldShortFlows = async () => (await holds()).filter(isShort).map(({ flows }) => flows);

const ALL = ['all flows'];
const ONE_WAY = ['one-way or untracked flows'];
const TUNNEL = ["VXLAN's outer packets"];

test('nftables', async () => {
  const forward = 'inet forward priority 0';
  for (const [rules, expected, where = forward, extra = ''] of [
    ...[
      'limit rate over 5/second drop',
      'quota over 20 mbytes drop',
      'meta length > 500 drop',
      'meta hour "09:00"-"17:00" drop',
      'ct bytes > 1000 meta mark set 1',
      'ct count over 5 drop',
      'meta mark set numgen inc mod 2',
      'meta mark set meta random',
      '@th,64,32 0xdeadbeef drop',
      'log',
      'log accept',
      'counter',
      'counter ip saddr 10.0.0.1 drop',
      'meta nftrace set 1',
    ].map((rule) => [rule, ALL]),
    ['counter name c accept', ALL, forward, 'counter c {}'],
    ['update @s { meta mark }', ALL, forward, 'set s { type mark; flags dynamic; }'],
    ['meta mark @s accept', ALL, forward, 'set s { type mark; counter; }'],
    [
      'meta mark @s drop',
      ALL,
      forward,
      'set s { type mark; flags dynamic; elements = { 1 limit rate over 1/second }; }',
    ],
    ['ip ecn ce drop', ['IPv4 flows']],
    ['ip id 7 drop', ['IPv4 flows']],
    ['tcp flags psh drop', ['TCP flows']],
    ['tcp window set 100', ['TCP flows']],

    // The allow-list.
    ['ip dscp cs1 meta mark set ct mark; ip6 dscp cs1 ct mark set 1; ip ttl 1 drop', []],
    ['ip saddr @s counter drop', [], forward, 'set s { type ipv4_addr; }'],
    ['fib saddr . iif oif missing drop; notrack', [], 'inet prerouting priority -300'],
    ['meta mark set jhash ip saddr . tcp sport mod 2', []],
    ['tcp flags syn tcp option maxseg size set rt mtu', []],
    ['tcp flags & (fin|syn|rst|psh|ack|urg) == 0 log', []],
    ['meta l4proto { icmp, icmpv6 } limit rate 5/second accept', []],
    ['ip frag-off & 0x1fff != 0 counter', []],
    ['ct state invalid limit rate 1/second log', []],
    ['ip saddr 10.0.0.1 log drop', []],
    ['limit rate 1/second log; drop', []],
    ['accept; log', []],

    // Each packet of a one-way stream is new.
    ['ct state { established, related } accept; limit rate 9/second accept; drop', ONE_WAY],
    ['ct state vmap { established : accept, invalid : drop }; log', ONE_WAY],
    ['ct state established accept; log', ALL, 'inet prerouting priority -300'],
    ['ip saddr 10.0.0.1 accept; log', ALL],

    // Rules about one pod or port.
    ['ip daddr 10.244.1.5 udp dport 53 counter', ['IPv4 UDP flows of 10.244.1.5 on port 53']],
    ['ip saddr 10.244.1.0/24 log', ['IPv4 flows of 10.244.1.0/24']],
    ['ip6 saddr fd00:1::/52 log', ['IPv6 flows of fd00:1::/52']],
    ['ct original ip daddr 10.96.0.9 log', ['IPv4 flows of 10.96.0.9']],
    ['ip saddr != 10.244.1.5 log', ['IPv4 flows']],
    ['tcp dport { 80, 90-99 } log', ['TCP flows on port 80', 'TCP flows on ports 90-99']],
    ['meta length > 500 tcp dport 80 drop', ['TCP flows on port 80']],
    ['limit rate 5/second tcp dport 80 drop', ALL],
    ['oifname pod2 jump x', ['flows through device 52'], forward, 'chain x { log; }'],
    ['iif vmap { br0 : goto x }', ['flows through device 51'], forward, 'chain x { log; }'],
    ['iifname "pod*" log', ['flows through device 51', 'flows through device 52']],
    ['iifname absent log', []],

    // Other families and hooks.
    ['log', ['flows through device 52'], 'netdev ingress device pod2 priority 0'],
    ['log', ALL, 'bridge output priority 0'],
    ['ether type arp log', [], 'bridge forward priority 0'],
    ['log', TUNNEL, 'inet input priority 0'],
    ['udp dport 8472 accept; log', [], 'inet input priority 0'],
    ['tcp dport 22 limit rate 1/second accept', [], 'inet output priority 0'],
  ]) {
    const [family, ...hook] = where.split(' ');
    const chain = `chain c { type filter hook ${hook.join(' ')}; ${rules}; }`;
    await nft(`flush ruleset\ntable ${family} t {\n${extra}\n${chain}\n}`);
    assert.deepEqual((await heldFlows()).sort(), expected, `${where}: ${rules}`);
  }
});

for (const tool of ['iptables-nft', 'iptables-legacy', 'ip6tables-nft', 'ip6tables-legacy']) {
  test(tool, async (t) => {
    const [family, pod] = tool.startsWith('ip6') ? ['IPv6', 'fd00::5'] : ['IPv4', '10.244.1.5'];
    const restore = (lines) =>
      run([`${tool}-restore`], { input: ['*mangle', ':POD -', ...lines, 'COMMIT\n'].join('\n') });
    t.after(() => restore([]));
    const all = [`${family} flows`];
    for (const [expected, ...rules] of [
      [all, '-m limit --limit 5/s -j ACCEPT'],
      [all, '-m string --algo bm --string jndi -j DROP'],
      [all, '-m connbytes --connbytes 9 --connbytes-dir both --connbytes-mode bytes -j DROP'],
      [all, '-j NFQUEUE --queue-num 7', '-j DROP'],
      [all, '-j NFLOG'],
      [all, '-m comment --comment billing'],
      [[`${family} TCP flows`], '-p tcp --tcp-flags PSH PSH -j DROP'],
      [[], '-p tcp --syn -m limit --limit 5/s -j ACCEPT'],
      [[], '-p tcp --tcp-flags SYN,RST SYN -j TCPMSS --clamp-mss-to-pmtu'],
      [[], '-m mark --mark 1 -m physdev --physdev-is-bridged -j CONNMARK --save-mark'],
      [[], '-m limit --limit 5/s -j LOG', '-j DROP'],
      [[], family === 'IPv6' ? '-m rt --rt-type 0 -j LOG' : '-f -j LOG'],
      [
        [`one-way or untracked ${family} flows`],
        '-m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT',
        '-j LOG',
      ],
      [[`${family} flows of ${pod}`], `-d ${pod} -j POD`],
      [[`${family} flows through device 52`], '-o pod2 -g POD'],
      [[`${family} flows through device 51`], '-i br+ -j POD'],
      [all, '! -i pod2 -j POD'],
      [[`${family} UDP flows on ports 50-53`], '-p udp -m multiport --ports 50:53 -j POD'],
    ]) {
      await restore(['-A POD -j LOG', ...rules.map((rule) => `-A FORWARD ${rule}`)]);
      assert.deepEqual(await heldFlows(), expected, rules.join('; '));
    }
  });
}

test('short flows stay behind a rule that tells their packets from the sample', async () => {
  const [TCP, UDP] = [['short TCP flows'], ['short UDP flows']];
  const filler = Array.from({ length: 250 }, (_, i) => `ip saddr 10.0.0.${i} drop;`).join('');
  for (const [rules, expected, extra = ''] of [
    ['tcp flags fin drop', TCP],
    ['tcp flags rst limit rate over 5/second drop', TCP],
    ['tcp flags syn accept; meta mark set 1', TCP],
    ['tcp flags fin counter', TCP],
    ['meta l4proto tcp ct status assured accept', TCP],
    ['tcp dport 80 tcp flags fin meta mark set 1', ['short TCP flows on port 80']],
    [`${filler} tcp flags fin meta mark set 1`, TCP],
    ['udp dport 40000 drop', ['short UDP flows on port 40000']],
    ['udp dport != 53 drop', UDP],
    ['udp dport @s drop', UDP, 'set s { type inet_service; }'],
    ['udp dport vmap { 7 : drop }', UDP],
    ['meta mark set jhash udp dport mod 2', UDP],
    ['meta mark set symhash mod 2', UDP],
    ['meta l4proto udp ct original proto-src 40000 drop', UDP],
    [`${filler} udp dport 40000 drop`, UDP],

    ['tcp flags syn tcp option maxseg size set rt mtu', []],
    ['tcp flags & (fin|syn|rst|ack) != syn ct state new drop', []],
    ['tcp flags & (fin|syn) == fin|syn drop', []],
    ['tcp dport 80 drop; udp sport 53 accept; ct mark 1 drop; ct status dnat accept', []],
    ['ct state established accept; tcp flags fin drop; udp dport 40000 drop', []],
    [`${filler} tcp dport 80 drop`, []],
  ]) {
    const chain = `chain c { type filter hook forward priority 0; ${rules}; }`;
    await nft(`flush ruleset\ntable inet t {\n${extra}\n${chain}\n}`);
    assert.deepEqual(await heldShortFlows(), expected, rules.slice(-80));
  }

  await run('ipset create ports bitmap:port range 1-65535'.split(' '));
  for (const [rule, expected] of [
    ['-m set --match-set ports dst -j DROP', ['short IPv4 UDP flows']],
    ['-m set --match-set ports src -j DROP', []],
    ['-m conntrack --ctorigsrcport 9 -j DROP', ['short IPv4 UDP flows']],
    ['-p tcp --tcp-flags FIN FIN -j DROP', ['short IPv4 TCP flows']],
    ['-p tcp --tcp-flags SYN,RST SYN -j TCPMSS --clamp-mss-to-pmtu', []],
  ]) {
    await nft('flush ruleset');
    await run(`iptables-nft -A FORWARD ${rule}`.split(' '));
    assert.deepEqual(await heldShortFlows(), expected, rule);
  }
});

test('a long chain is followed to its end', async () => {
  const many = (verdict) =>
    Array.from({ length: 250 }, (_, i) => `ip saddr 10.0.0.${i} ${verdict}`).join('\n');
  for (const [last, expected] of [
    ['drop', []],
    ['accept', ['IPv4 flows']],
  ]) {
    await nft(`flush ruleset; table ip t { chain c { type filter hook forward priority 0; policy drop
      ${many('accept')}\nlog\n${many(last)}
    }; }`);
    assert.deepEqual(await heldFlows(), expected);
  }
});

test('ebtables', async () => {
  await run('ebtables-nft -A FORWARD -p IPv4 --ip-src 10.0.0.1 -j DROP'.split(' '));
  assert.deepEqual(await heldFlows(), []);
  await run('ebtables-nft -A FORWARD --limit 5/s -j ACCEPT'.split(' '));
  assert.deepEqual(await heldFlows(), ALL);
});

test('a hold names its rule, and follows changes to rules and sets', async (t) => {
  await nft(`table ip t {
    set s { type ipv4_addr; flags dynamic; }
    chain c { type filter hook forward priority 0; ip saddr @s drop; udp dport 53 accept; }
  }`);
  const reader = new RuleReader();
  const changes = [];
  t.after(reader.watch((change) => changes.push(change)));
  const causesAfter = async (command, change) => {
    await nft(command);
    await eventually(() => assert.equal(changes.splice(0).at(-1), change));
    return (await holds(reader)).flatMap((hold) => (isShort(hold) ? [] : hold.cause));
  };
  assert.ok((await holds(reader)).every(isShort));
  assert.deepEqual(await causesAfter('add element ip t s { 10.0.0.1 }', 'verdicts'), []);

  const [, handle] = /accept # handle (\d+)/.exec(await run('nft -a list table ip t'.split(' ')));
  const limit = 'udp dport 53 limit rate 5/second accept comment "DNS"';
  const named = (number) =>
    `limit in nftables ip t c, rule ${number} (protocol udp dport 53 limit accept comment "DNS")`;
  assert.deepEqual(await causesAfter(`replace rule ip t c handle ${handle} ${limit}`, 'rules'), [
    named(2),
  ]);
  assert.deepEqual(await causesAfter('insert rule ip t c ip saddr 10.0.0.9 drop', 'plain-rules'), [
    named(3),
  ]);
  assert.deepEqual(await causesAfter(`delete rule ip t c handle ${handle}`, 'rules'), []);
  const [cause] = await causesAfter('add element ip t s { 10.0.0.2 counter }', 'rules');
  assert.match(cause, /^a stateful or very large set in .* \(saddr @s drop\)/);
});
