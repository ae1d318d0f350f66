// The same disturbed TCP connections cross a node under Holdfast and under kube-proxy, behind a rule
// that drops invalid packets. LAB_SEED=N picks other ones.
import assert from 'node:assert/strict';
import { test } from 'node:test';
import { setTimeout as sleep } from 'node:timers/promises';
import { FAST_LEASE_MS } from '../../src/datapath/maps/layout.gen.ts';
import { IS_WIDEST } from '../lab/breadth.ts';
import { optionsOf, plansOf, Script } from '../lab/fast-path/connections.ts';
import { awaitShortFlows, stackPackets } from '../lab/fast-path/index.ts';
import { Lab } from '../lab/index.ts';
import { Tap } from '../lab/packets/tap.ts';
import { build, TCP } from '../packet/wire.ts';

const SEED = Number(process.env.LAB_SEED ?? 1);
const PLANS = plansOf(SEED, IS_WIDEST ? 400 : 160);
const [SERVER_PORT, FIRST_PORT] = [9, 20_000];
/** A segment's window is its serial number, from one of these. */
const [WINDOW, DENIED_WINDOW] = [60_000, 30_000];
/** Enough to make a connection busy, however long a turn takes. */
const BURST = 20;
const AT_ONCE = 40;
const SENDERS = ['client', 'server'];

const nameOf = ({ from, flags, bytes }) =>
  [from, ...Object.keys(TCP).filter((flag) => flags & TCP[flag]), bytes].join(' ');

/** Plays every plan's script, and records which of its segments arrive as they were sent. */
class Stage {
  scripts = PLANS.map((plan) => new Script(plan));
  sent = PLANS.map(() => []);
  strays = [];
  turns = 0;

  constructor(scene) {
    Object.assign(this, scene);
  }

  /** The two ends, as one of them knows them. */
  endsOf(index, at) {
    const { family, isService } = PLANS[index];
    const { address, port } = this.service.clusterIP('TCP', family);
    const server = [this.hosts.server.address[family], SERVER_PORT];
    return {
      client: [this.hosts.client.address[family], FIRST_PORT + index],
      server: isService && at === 'client' ? [address, port] : server,
    };
  }

  /** Sends some steps of each script, and waits until they have arrived or been dropped. */
  async turn(stepsOf) {
    const packets = { client: [], server: [] };
    for (const [index, script] of this.scripts.entries()) {
      for (const step of stepsOf(script, index).filter(Boolean)) {
        const { client, server } = this.endsOf(index, step.from);
        const [from, to] = step.from === 'client' ? [client, server] : [server, client];
        const window = (step.isDenied ? DENIED_WINDOW : WINDOW) + this.sent[index].length;
        const payload = Buffer.alloc(step.bytes);
        const options = optionsOf(step);
        packets[step.from].push(
          build({ ...step, protocol: 'TCP', from, to, window, options, payload }),
        );
        this.sent[index].push({ ...step, window, options, arrived: false });
      }
    }
    for (const [from, to] of [SENDERS, SENDERS.toReversed()]) {
      if (packets[from].length === 0) continue;
      const ends = [from, to].map((name) => [this.hosts[name].address.IPv4, ++this.turns]);
      this.taps[from].send(
        ...packets[from],
        build({ protocol: 'UDP', from: ends[0], to: ends[1] }),
      );
      await this.taps[to].take('the end of a turn', (each) => each.ends.to[1] === ends[1][1]);
      for (const packet of this.taps[to].arrivals.splice(0)) this.receive(packet, to);
    }
  }

  receive({ ends, segment, intact }, at) {
    const index = (at === 'client' ? ends.to : ends.from)[1] - FIRST_PORT;
    if (!PLANS[index]) return;
    const { client, server } = this.endsOf(index, at);
    const step = this.sent[index].find(({ window }) => window === segment.readUInt16BE(14));
    const numbers = [segment.readUInt32BE(4), segment.readUInt32BE(8), segment[13]];
    const urgentAndOptions = segment.toString('hex', 18, (segment[12] >> 4) * 4);
    const seen = [ends.from, ...numbers, urgentAndOptions, intact];
    const source = at === 'client' ? server : client;
    const rest = `0000${step?.options.toString('hex')}`;
    if (`${seen}` === `${[source, step?.sequence, step?.acknowledged, step?.flags, rest, true]}`)
      step.arrived = true;
    else this.strays.push(`connection ${index}: ${seen}`);
  }

  /** One step of each script at a time, with one silence that outlasts the leases. */
  async play(stepsOf, silenceAt) {
    const steps = this.scripts.map(stepsOf);
    for (let at = 0; steps.some(({ length }) => at < length); at++) {
      if (at === silenceAt) await sleep(1.2 * FAST_LEASE_MS);
      await this.turn((_, index) => [steps[index][at]]);
    }
  }

  /** A few at a time, so that a lease outlasts many turns. Returns how many segments skipped the stack. */
  async playShort() {
    const [before, sentBefore, turnsBefore] = [
      await stackPackets(this.node),
      this.sent.flat().length,
      this.turns,
    ];
    const stories = this.scripts.map((script, index) =>
      PLANS[index].life === 'short' ? [...script.open(), ...script.end()] : [],
    );
    const beforeSilence = (index) => PLANS[index].stepsBeforeSilence;
    for (let first = 0; first < PLANS.length; first += AT_ONCE) {
      await this.play((_, index) =>
        index >= first && index < first + AT_ONCE
          ? stories[index].slice(0, beforeSilence(index))
          : [],
      );
    }
    await this.play((_, index) => stories[index].slice(beforeSilence(index)), 0);
    const sent = this.sent.flat().length - sentBefore + (this.turns - turnsBefore) / 2;
    return sent - ((await stackPackets(this.node)) - before);
  }

  /** Returns the share of the segments that crossed the stack. */
  async talk() {
    const before = await stackPackets(this.node);
    for (const from of SENDERS) await this.turn((script) => script.talk(from, BURST));
    const busy = PLANS.filter(({ life }) => life === 'busy').length;
    return ((await stackPackets(this.node)) - before) / (2 * BURST * busy);
  }

  /** For each connection: whether conntrack would keep it through an idle hour. */
  async survivors() {
    const list = (family) => this.node.run(['conntrack', '-L', '-p', 'tcp', '-f', family]);
    const entries = `${await list('ipv4')}\n${await list('ipv6')}`;
    const lasting = [...entries.matchAll(/ (\d+) ESTABLISHED \S+ \S+ sport=(\d+)/g)].flatMap(
      ([, seconds, port]) => (seconds > 3600 ? port - FIRST_PORT : []),
    );
    return PLANS.map((_, index) => lasting.includes(index));
  }
}

test(`seed ${SEED}: no connection hangs, is reset or gets through, unless it does under kube-proxy`, async (t) => {
  const lab = await Lab.start({ nodes: 1 });
  const [node] = lab.nodes;
  const hosts = {
    client: await lab.addPod('client', node),
    server: await lab.addPod('server', node),
  };
  const service = await lab.expose('scripted', {
    backends: [hosts.server],
    targetPort: SERVER_PORT,
  });
  // The scripts speak for the pods' own stacks.
  for (const host of Object.values(hosts)) {
    await host.nft(`table inet mute { chain input { type filter hook input priority 0
      meta l4proto { tcp, udp } drop
    }; }`);
  }
  await node.nft(`table inet strict { chain forward { type filter hook forward priority -1
    ct state invalid drop
    ct state new tcp window < ${WINDOW} drop
  }; }`);
  const taps = { client: await Tap.open(t, hosts.client), server: await Tap.open(t, hosts.server) };

  const perform = async (isWarm) => {
    const stage = new Stage({ node, hosts, service, taps });
    const skipped = await stage.playShort();
    const ifLong = (steps) => (script, index) =>
      PLANS[index].life === 'short' ? [] : steps(script);
    await stage.play(ifLong((script) => script.open()));
    let rounds = 1;
    while (!isWarm(await stage.talk(), rounds)) assert.ok(++rounds < 30, 'it stayed on the stack');
    await stage.play(
      ifLong((script) => script.end()),
      6,
    );
    return { ...stage, rounds, skipped, survivors: await stage.survivors() };
  };
  await stackPackets(node);
  await awaitShortFlows(node);
  const ours = await perform((share) => share < 0.25);
  await lab.useProxy('nftables');
  const theirs = await perform((_, rounds) => rounds === ours.rounds);

  const faults = PLANS.flatMap((plan, index) => {
    const found = ours.sent[index].flatMap((step, at) => {
      const { arrived } = theirs.sent[index][at];
      if (arrived && !step.arrived && !step.isDenied)
        return `segment ${at} (${nameOf(step)}) was lost`;
      // A stale segment that passes does no harm, unless it opens or resets a connection.
      // An echo of the handshake can make conntrack refuse all that follows, a real reset too.
      const isBroken = theirs.sent[index].slice(0, at).some((each) => !each.arrived);
      const matters = step.flags & TCP.SYN || (step.flags & TCP.RST && !isBroken);
      return step.arrived && !arrived && matters ? `segment ${at} (${nameOf(step)}) passed` : [];
    });
    const isOpen = plan.ending === 'idle' || plan.reuse === 'allowed';
    if (isOpen && theirs.survivors[index] && !ours.survivors[index])
      found.push('it would time out');
    if (ours.survivors[index] && !theirs.survivors[index] && ours.scripts[index].isClosed)
      found.push('it would linger');
    const story = ours.sent[index].filter(({ bytes }) => bytes !== 50).map(nameOf);
    const { life, ending, reuse, stepsBeforeSilence } = plan;
    const title = `${index} (${life}, ${ending}, reuse ${reuse}, silence at ${stepsBeforeSilence})`;
    return found.length > 0 ? `${title}: ${found.join(', ')}, in ${story.join(', ')}` : [];
  });
  assert.equal(faults.length, 0, faults.join('\n'));
  assert.ok(
    ours.skipped > 0 && theirs.skipped === 0,
    `${ours.skipped} and ${theirs.skipped} skipped`,
  );
  t.diagnostic(`${ours.skipped} segments of short connections skipped the stack`);
  assert.deepEqual(ours.strays, theirs.strays);

  const all = theirs.sent.flat();
  assert.ok(
    all.some(({ isDenied, arrived }) => isDenied && !arrived),
    'nothing was denied',
  );
  assert.ok(
    all.filter(({ arrived }) => arrived).length > 0.9 * all.length,
    'the scripts are wrong',
  );
  assert.ok(theirs.survivors.includes(true));
});
