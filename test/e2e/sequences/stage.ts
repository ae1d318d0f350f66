// Two like nodes, one with BPF NAT and one with kube-proxy, on which many sequences play in step.
import { setTimeout as sleep } from 'node:timers/promises';
import { FAMILIES, Lab } from '../../lab/index.ts';
import type { Sequence } from './generate.ts';
import { type Delivery, Lane } from './lane.ts';
import { CHANGE, type Move, movesOf } from './moves.ts';
import { Wiretap } from './wiretap.ts';

/** The two backends of a Service are two ports of one pod. */
const BACKEND_PORTS = [7001, 7002];
const CLIENT_PORTS = { first: 10_000, last: 65_535 };

export type Turn = typeof CHANGE | { move: Move; bpf: Delivery[]; kernel: Delivery[] };

/** A node, with clients, backends and Services of its own. */
class Side {
  node;
  taps: Record<string, Wiretap> = {};
  services = {};
  #label = 0;

  static async start(lab, node) {
    const side = Object.assign(new Side(), { node });
    const add = (role, where) => lab.addPod(`${role}-${node.name}`, where, { serve: false });
    const hosts = {
      pod: await add('pod', node),
      local: await add('local', node),
      remote: await add('remote', lab.nodes[0]),
      outsider: await lab.addOutsider(`out-${node.name}`, node),
    };
    for (const [role, host] of Object.entries(hosts)) side.taps[role] = await Wiretap.open(host);
    for (const place of ['local', 'remote']) {
      const options = { type: 'NodePort', backends: [hosts[place]], targetPort: BACKEND_PORTS[0] };
      const expose = (number) => lab.expose(`${place}-${node.name}-${number}`, options);
      side.services[place] = [await expose(0), await expose(1)];
    }
    return side;
  }

  laneFor(sequence: Sequence, port: number, changes: number): Lane {
    const { protocol, family, client, backend } = sequence;
    const frontends = this.services[backend].map((service) =>
      client === 'pod'
        ? service.clusterIP(protocol, family)
        : service.nodePort(this.node, protocol, family),
    );
    const addressOf = (role) => this.taps[role].host.address[family];
    return new Lane(sequence, {
      client: [addressOf(client), port],
      frontends: frontends.map((target) => [target.address, target.port]),
      backends: [0, 1].map((nth) => [addressOf(backend), BACKEND_PORTS[(changes + nth) % 2]]),
    });
  }

  /** Makes one move in each lane, and returns what each delivered. */
  async play(turns: { lane: Lane; move: Move }[]): Promise<Delivery[][]> {
    const byLabel = new Map();
    for (const [index, { lane, move }] of turns.entries()) {
      this.#label = (this.#label % 0xffff) + 1;
      byLabel.set(this.#label, index);
      this.taps[lane.sequence[move.from]].send(lane.packetsOf(move, this.#label));
    }
    // The second time is for what the node sent in answer.
    await this.flush();
    await this.flush();

    const deliveries = turns.map(() => []);
    for (const [role, tap] of Object.entries(this.taps)) {
      const to = role === 'pod' || role === 'outsider' ? 'client' : 'backend';
      for (const arrival of tap.takeArrivals()) {
        const index =
          arrival.label === undefined
            ? turns.findIndex(({ lane }) => lane.sequence[to] === role && lane.owns(to, arrival))
            : byLabel.get(arrival.label);
        const turn = turns[index];
        if (turn) deliveries[index].push(turn.lane.receive(to, arrival, turn.move));
      }
    }
    return deliveries;
  }

  /** Returns once every packet that is on its way has arrived. */
  async flush(): Promise<void> {
    const { pod, outsider, local, remote } = this.taps;
    const pairs = [pod, outsider].flatMap((client) =>
      [local, remote].map((each) => [client, each]),
    );
    const ways = pairs.flatMap(([a, b]) => [
      [a, b],
      [b, a],
    ]);
    await Promise.all(ways.flatMap(([a, b]) => FAMILIES.map((family) => a.flushTo(b, family))));
  }
}

export class Stage {
  readonly lab;
  readonly bpf: Side;
  readonly kernel: Side;
  /** Time to let pass at each change of backend, so that timeouts come into play. */
  pauseMs = 0;
  #port = CLIENT_PORTS.first;
  #changes = 0;

  private constructor(lab, bpf, kernel) {
    Object.assign(this, { lab, bpf, kernel });
  }

  static async start(): Promise<Stage> {
    const lab = await Lab.start({ nodes: 3, proxy: 'none' });
    const [elsewhere, ours, theirs] = lab.nodes;
    // The node of the remote backends must only forward.
    await elsewhere.nft('delete table inet cni');
    const sides = await Promise.all([ours, theirs].map((node) => Side.start(lab, node)));
    await Promise.all([ours.useProxy('holdfast', ['--nat=bpf']), theirs.useProxy('nftables')]);
    await lab.synced();
    await Promise.all(sides.map((side) => side.flush()));
    return new Stage(lab, ...sides);
  }

  /** A change of backend is everyone's, so each sequence waits at it for the others. */
  async play(sequences: readonly Sequence[]): Promise<Turn[][]> {
    const sides = [this.bpf, this.kernel];
    const runs = sequences.map((sequence) => {
      if (++this.#port > CLIENT_PORTS.last) throw new Error('The client has no unused port left');
      const lanes = sides.map((side) => side.laneFor(sequence, this.#port, this.#changes));
      return { lanes, moves: movesOf(sequence), turns: [] };
    });
    const nextOf = ({ moves, turns }) => moves[turns.length];

    for (let left = runs; (left = left.filter(nextOf)).length > 0;) {
      const moving = left.filter((run) => nextOf(run) !== CHANGE);
      if (moving.length === 0) {
        await this.#changeBackends();
        for (const { lanes, turns } of left) {
          for (const lane of lanes) lane.noteChange();
          turns.push(CHANGE);
        }
        continue;
      }
      const [bpf, kernel] = await Promise.all(
        sides.map((side, nth) =>
          side.play(moving.map((run) => ({ lane: run.lanes[nth], move: nextOf(run) }))),
        ),
      );
      for (const [index, run] of moving.entries())
        run.turns.push({ move: nextOf(run), bpf: bpf[index], kernel: kernel[index] });
    }
    return runs.map(({ turns }) => turns);
  }

  close(): void {
    for (const { taps } of [this.bpf, this.kernel])
      for (const tap of Object.values(taps)) tap.close();
  }

  async #changeBackends(): Promise<void> {
    const targetPort = BACKEND_PORTS[++this.#changes % 2];
    const services = [this.bpf, this.kernel].flatMap((side) => Object.values(side.services).flat());
    await Promise.all(services.map((service) => service.write({ targetPort })));
    await Promise.all([this.lab.synced(), sleep(this.pauseMs)]);
  }
}
