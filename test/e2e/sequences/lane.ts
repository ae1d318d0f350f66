// One sequence on one node: makes each move's packets, and puts what arrives into words.
import { readPacket } from '../../lab/packets/read.ts';
import { build, type End, fragmentsOf, icmp, TCP } from '../../packet/wire.ts';
import type { Party, Sequence } from './generate.ts';
import type { Move } from './moves.ts';
import { type Arrival, HOPS, withLabel } from './wiretap.ts';

const FRAGMENT_BYTES = 1104;
const ICMP_PROTOCOLS = [1, 58];
const QUOTED_BYTES = 200;

/** Addresses differ between the nodes, so a delivery names them by their roles. */
export interface Delivery {
  readonly to: Party;
  readonly text: string;
  /** It is undamaged, and has the addresses and ports of its conversation. */
  readonly fits: boolean;
}

export interface Addresses {
  readonly client: End;
  /** One for each conversation. */
  readonly frontends: readonly End[];
  /** The one in use at the start, then the other. */
  readonly backends: readonly End[];
}

const same = (a: End | undefined, b: End | undefined) => a?.[0] === b?.[0] && a?.[1] === b?.[1];

export class Lane {
  readonly sequence: Sequence;
  readonly addresses: Addresses;
  /** For each conversation, the last genuine packet that each end received. */
  readonly #received: Partial<Record<Party, Arrival>>[] = [{}, {}];
  /** The UDP conversations that have yet to reach the present backend. */
  readonly #unopened = new Set([0, 1]);

  constructor(sequence: Sequence, addresses: Addresses) {
    this.sequence = sequence;
    this.addresses = addresses;
  }

  /** A backend answers whatever source it saw, so it has nothing to send if it saw none. */
  packetsOf(move: Move, label: number): Buffer[] {
    const ends = this.#endsOf(move.from, move.conversation);
    if (!ends) return [];
    if (move.error) {
      const quoted = this.#received[move.conversation][move.from]?.bytes.subarray(0, QUOTED_BYTES);
      if (!quoted) return [];
      const kind = move.error === 'too big' ? { tooBigFor: 1400 } : move.error;
      const packet = icmp(ends.from[0], ends.to[0], kind, quoted);
      packet[this.sequence.family === 'IPv4' ? 8 : 7] = HOPS;
      return [withLabel(packet, label)];
    }
    const segment = {
      ...ends,
      protocol: this.sequence.protocol,
      flags: move.flags?.split(' ').reduce((bits, name) => bits | TCP[name], 0),
      sequence: move.sequence,
      acknowledged: move.acknowledged,
      payload: Buffer.alloc(move.bytes ?? 0, 'holdfast'),
      hops: HOPS,
    };
    if (!move.fragments) return [withLabel(build(segment), label)];
    // NAT may give fragments another identification, so their label is at the end of the payload.
    segment.payload.writeUInt16BE(label, segment.payload.length - 2);
    const fragments = fragmentsOf(segment, label, FRAGMENT_BYTES);
    return [...move.fragments].map((index) => fragments[Number(index)]);
  }

  /** Whether a packet that a kernel made is meant for this lane. */
  owns(to: Party, arrival: Arrival): boolean {
    const { from, to: destination } = endsAsTransport(arrival);
    if (to === 'client') return same(destination, this.addresses.client);
    return this.#received.some(({ backend }) => same(backend?.ends.from, from));
  }

  receive(to: Party, arrival: Arrival, move: Move): Delivery {
    const ends = endsAsTransport(arrival);
    const isError = ICMP_PROTOCOLS.includes(arrival.protocol);
    // A connection's first packet may come from any port. Later ones must come from the same.
    const opens = to === 'backend' && !isError && this.#opens(move);
    const usual = this.#endsOf(to, move.conversation);
    const fits =
      arrival.intact && (opens || (same(ends.from, usual?.to) && same(ends.to, usual?.from)));

    const source = this.#nameOf(ends.from, to);
    const text = [
      `${this.#nameOf(ends.to, to)} gets ${contentOf(arrival)} from ${source}`,
      ...(isError && arrival.ends.from[0] !== ends.from[0] ? ['sent by another address'] : []),
      ...(arrival.intact ? [] : ['with a wrong checksum']),
      ...(arrival.intact && !fits ? ['with other ends than before'] : []),
    ].join(', ');
    if (!move.isStray && !isError && to !== move.from)
      this.#received[move.conversation][to] = arrival;
    return { to, text, fits };
  }

  noteChange(): void {
    this.#unopened.add(0).add(1);
  }

  #opens({ flags, conversation, isStray }: Move): boolean {
    if (this.sequence.protocol === 'UDP') return this.#unopened.delete(conversation);
    return flags === 'SYN' && !isStray;
  }

  #endsOf(party: Party, conversation: number) {
    const { client, frontends } = this.addresses;
    if (party === 'client') return { from: client, to: frontends[conversation] };
    const seen = this.#received[conversation].backend?.ends;
    return seen && { from: seen.to, to: seen.from };
  }

  #nameOf(end: End, at: Party): string {
    const { client, frontends, backends } = this.addresses;
    const frontend = frontends.findIndex((each) => same(each, end));
    const backend = backends.findIndex((each) => same(each, end));
    if (frontend >= 0 && at === 'client') return `frontend ${frontend}`;
    if (backend >= 0) return `backend ${'AB'[backend]}`;
    return end[0] === client[0] ? 'the client' : 'the node';
  }
}

/** For an ICMP error, those of an answer to the packet that it quotes. */
function endsAsTransport({ protocol, ends, segment }: Arrival) {
  if (!ICMP_PROTOCOLS.includes(protocol) || segment.length < 36) return ends;
  const quoted = segment.subarray(8);
  if (quoted[0] >> 4 !== 4 && (quoted[0] >> 4 !== 6 || quoted.length < 48)) return ends;
  const { from, to } = readPacket(quoted).ends;
  return { from: to, to: from };
}

function contentOf({ protocol, segment }: Arrival): string {
  if (ICMP_PROTOCOLS.includes(protocol)) return `ICMP ${segment[0]}/${segment[1]}`;
  if (protocol === 17) return `${segment.length - 8} bytes`;
  const flags = Object.keys(TCP).filter((name) => segment[13] & TCP[name]);
  const numbers = `seq ${segment.readUInt32BE(4)} ack ${segment.readUInt32BE(8)}`;
  return `${flags.join(' ')} ${numbers} +${segment.length - 4 * (segment[12] >> 4)}`;
}
