// Scripts of TCP connections over a network that loses, repeats, delays and reorders segments.
import fc from 'fast-check';
import { TCP } from '../../packet/wire.ts';

export type Sender = 'client' | 'server';

export interface Step {
  readonly from: Sender;
  readonly flags: number;
  readonly sequence: number;
  readonly acknowledged: number;
  readonly bytes: number;
  /** The ends of a block that it acknowledges out of order. */
  readonly sack?: readonly [number, number];
  /** It opens a connection that the firewall forbids. */
  readonly isDenied?: boolean;
}

/** `undefined` lets a turn pass. */
export type Steps = (Step | undefined)[];

const FAULTS = ['none', 'none', 'none', 'lose', 'repeat', 'echo', 'overtake', 'delay'] as const;
const { SYN, ACK, FIN, RST } = TCP;
const sender = fc.constantFrom<Sender>('client', 'server');
const number = fc.noBias(fc.nat(2 ** 32 - 1));

const plan = fc.record({
  family: fc.constantFrom('IPv4', 'IPv6'),
  isService: fc.boolean(),
  // A short connection goes from its handshake to its end with at most one silence.
  life: fc.constantFrom('busy', 'busy', 'quiet', 'short', 'short', 'short'),
  stepsBeforeSilence: fc.integer({ min: 3, max: 24 }),
  hasSack: fc.boolean(),
  firstNumbers: fc.record({ client: number, server: number }),
  ending: fc.constantFrom('close', 'half-close', 'simultaneous', 'reset', 'late-reset', 'idle'),
  endedBy: sender,
  reuse: fc.constantFrom('none', 'allowed', 'denied'),
  faults: fc.array(fc.constantFrom(...FAULTS), { minLength: 40, maxLength: 40 }),
});
export type Plan = typeof plan extends fc.Arbitrary<infer T> ? T : never;

export function plansOf(seed: number, count: number): Plan[] {
  return fc.sample(fc.noBias(plan), { seed, numRuns: count });
}

/** The options of a step: a SYN permits SACK. */
export function optionsOf({ flags, sack }: Step): Buffer {
  const [NOP, SACK_PERMITTED, SACK] = [1, 4, 5];
  if (!sack) return Buffer.from(flags & SYN ? [NOP, NOP, SACK_PERMITTED, 2] : []);
  const options = Buffer.concat([Buffer.of(NOP, NOP, SACK, 10)], 12);
  sack.forEach((edge, at) => options.writeUInt32BE(edge, 4 + 4 * at));
  return options;
}

const other = (from: Sender): Sender => (from === 'client' ? 'server' : 'client');

/** Two ends that follow TCP. Call `open`, then `talk` any number of times, then `end`. */
export class Script {
  readonly #plan: Plan;
  readonly #next: Record<Sender, number>;
  /** Copies of the handshake's segments, which arrive as the connection ends. */
  readonly #echoes: Step[] = [];
  #faults = 0;
  #hasLoss = false;

  constructor(plan: Plan) {
    this.#plan = plan;
    this.#next = { ...plan.firstNumbers };
  }

  /** Whether the node has seen both FINs and their acknowledgements, and no new connection. */
  get isClosed(): boolean {
    const { ending, reuse } = this.#plan;
    return !ending.endsWith('reset') && ending !== 'idle' && reuse !== 'allowed' && !this.#hasLoss;
  }

  open(): Steps {
    return this.#disturb(this.#handshake(), this.#echoes);
  }

  talk(from: Sender, segments: number): Step[] {
    if (this.#plan.life !== 'busy') return [];
    return Array.from({ length: segments }, () => this.#send(from, ACK, 50));
  }

  end(): Steps {
    const { ending, reuse } = this.#plan;
    const late: Step[] = [];
    const steps = [...this.#echoes, ...this.#disturb(this.#ending(), late), ...late];
    // Data that comes again is acknowledged again.
    const repeated = late.filter(({ bytes }) => bytes > 0);
    if (ending === 'idle')
      return [...steps, ...repeated.map(({ from }) => this.#send(other(from), ACK))];
    if (reuse === 'none') return steps;
    for (const each of ['client', 'server'] as const) this.#next[each] += 2 ** 27;
    if (reuse === 'allowed') return [...steps, ...this.#handshake(), ...this.#exchange()];
    const syn = { ...this.#send('client', SYN), isDenied: true };
    return [...steps, syn, syn];
  }

  #handshake(): Step[] {
    const opening = [this.#send('client', SYN), this.#send('server', SYN | ACK)];
    return [...opening, this.#send('client', ACK), ...this.#exchange()];
  }

  #exchange(): Step[] {
    const request = this.#send('client', ACK, 99);
    if (!this.#plan.hasSack)
      return [request, this.#send('server', ACK, 99), this.#send('client', ACK)];
    // The first half of the answer is lost beyond the node, and is sent again.
    const [first, second] = [this.#send('server', ACK, 40), this.#send('server', ACK, 59)];
    const complete = this.#send('client', ACK);
    const sack = [second.sequence, complete.acknowledged] as const;
    const partial = { ...complete, acknowledged: first.sequence, sack };
    return [request, first, second, partial, first, complete];
  }

  #ending(): Step[] {
    const { ending, endedBy: first } = this.#plan;
    const second = other(first);
    const finish = (from: Sender): Step[] => [
      this.#send(from, ACK, 10),
      this.#send(from, FIN | ACK),
      this.#send(other(from), ACK),
    ];
    switch (ending) {
      case 'idle':
        return this.#exchange();
      case 'reset':
        return [...this.#exchange(), this.#send(second, ACK), this.#send(first, RST | ACK)];
      case 'late-reset':
        return [...finish(first), this.#send(second, ACK, 10), this.#send(first, RST | ACK)];
      case 'simultaneous': {
        const fin = this.#send(first, FIN | ACK);
        const crossing = { ...this.#send(second, FIN | ACK), acknowledged: fin.sequence };
        return [fin, crossing, this.#send(first, ACK), this.#send(second, ACK)];
      }
      case 'half-close':
        return [
          ...finish(first),
          ...this.talk(second, 4),
          this.#send(first, ACK),
          ...finish(second),
        ];
      default:
        return [...finish(first), ...finish(second)];
    }
  }

  #send(from: Sender, flags: number, bytes = 0): Step {
    const sequence = this.#next[from] >>> 0;
    this.#next[from] += bytes + Number((flags & (SYN | FIN)) !== 0);
    const acknowledged = flags & ACK ? this.#next[other(from)] >>> 0 : 0;
    return { from, flags, sequence, acknowledged, bytes };
  }

  /** No segment comes before one that it acknowledges. `late` receives the copies that linger. */
  #disturb(steps: Step[], late: Step[]): Steps {
    const out: Steps = [];
    steps.forEach((step, at) => {
      const fault = this.#plan.faults[this.#faults++];
      const before = steps[at - 1];
      // Lost on the way to the node, so that the other end may repeat itself.
      if (fault === 'lose' && step.flags === ACK && !step.bytes) {
        if (before?.from === other(step.from) && at % 2) out.push(before, step);
        else this.#hasLoss = true;
      } else if (fault === 'overtake' && before?.from === step.from && out.at(-1) === before) {
        out.splice(-1, 0, step);
      } else {
        if (fault === 'delay') out.push(undefined, undefined);
        out.push(step);
        // Also what a loss beyond the node looks like.
        if (fault === 'repeat') out.push(step);
        if (fault === 'echo') late.push(step);
      }
    });
    return out;
  }
}
