// A host that sends only what it is told to, and reports each datagram that reaches it.
import { spawn } from 'node:child_process';
import { EventEmitter, once } from 'node:events';
import { join } from 'node:path';
import { createInterface } from 'node:readline';
import { PROJECT_ROOT, run, scratchDirectory } from '../../lab/index.ts';
import { type Packet, readPacket } from '../../lab/packets/read.ts';
import { build, sum } from '../../packet/wire.ts';

const FLUSH_PORT = 9;
const FRAGMENT_HEADER = 44;
/** Tells our packets from those that a kernel made, which start with 64. */
export const HOPS = 200;

const SILENCE = `table inet silence {
  chain prerouting {
    type filter hook prerouting priority -500; policy drop
    icmpv6 type { nd-neighbor-solicit, nd-neighbor-advert } accept
  }
}`;

export interface Arrival extends Packet {
  readonly bytes: Buffer;
  readonly protocol: number;
  /** Which move sent it. Undefined if a kernel made it. */
  readonly label: number | undefined;
}

let program: Promise<string> | undefined;

async function compile() {
  const output = join(scratchDirectory('tap'), 'tap');
  await run(['gcc', '-O1', '-o', output, join(PROJECT_ROOT, 'test/lab/packets/tap.c')]);
  return output;
}

export class Wiretap {
  readonly host;
  readonly #child;
  readonly #events = new EventEmitter().setMaxListeners(0);
  readonly #fragments = new Map<string, Fragment[]>();
  #arrivals: Arrival[] = [];
  #flushes = 0;

  private constructor(host, child) {
    this.host = host;
    this.#child = child;
  }

  static async open(host) {
    await host.nft(SILENCE);
    const [command, ...args] = host.enter([await (program ??= compile()), 'eth0']);
    const tap = new Wiretap(host, spawn(command, args, { stdio: ['pipe', 'pipe', 'inherit'] }));
    const lines = createInterface({ input: tap.#child.stdout });
    lines.on('line', (hex) => hex && tap.#receive(Buffer.from(hex, 'hex')));
    await once(lines, 'line');
    return tap;
  }

  send(packets: readonly Buffer[]) {
    this.#child.stdin.write(packets.map((packet) => `${packet.toString('hex')}\n`).join(''));
  }

  /** Sends a datagram after all that was sent before, and waits for it to arrive. */
  async flushTo(peer: Wiretap, family) {
    const name = `${this.host.name} ${++this.#flushes}`;
    const [from, to] = [this, peer].map(({ host }) => [host.address[family], FLUSH_PORT]);
    const arrived = once(peer.#events, name, { signal: AbortSignal.timeout(30_000) });
    this.send([build({ protocol: 'UDP', from, to, payload: Buffer.from(name) })]);
    await arrived;
  }

  takeArrivals() {
    this.#fragments.clear();
    return this.#arrivals.splice(0);
  }

  close() {
    this.#child.kill();
  }

  #receive(packet: Buffer) {
    const bytes = this.#reassemble(packet);
    if (!bytes) return;
    const [protocol, hops, labelAt] = isIPv4(bytes)
      ? [bytes[9], bytes[8], 4]
      : [bytes[6], bytes[7], 2];
    const label = bytes.readUInt16BE(bytes === packet ? labelAt : bytes.length - 2);
    const read = readPacket(bytes);
    const isOurs = hops > HOPS - 10 && hops <= HOPS;
    if (protocol === 17 && read.ends.to[1] === FLUSH_PORT)
      this.#events.emit(read.segment.subarray(8).toString());
    else this.#arrivals.push({ ...read, bytes, protocol, label: isOurs ? label : undefined });
  }

  /** The kernel's NAT cuts a datagram anew, so only whole ones can be compared. */
  #reassemble(packet: Buffer) {
    const fragment = fragmentOf(packet);
    if (!fragment) return packet;
    const parts = [...(this.#fragments.get(fragment.key) ?? []), fragment];
    this.#fragments.set(fragment.key, parts);
    const body = [];
    for (let offset = 0; ; offset += body.at(-1).length) {
      const part = parts.find((each) => each.offset === offset);
      if (!part) return undefined;
      body.push(part.body);
      if (part.isLast) return joined(part.header, Buffer.concat(body));
    }
  }
}

const isIPv4 = (packet: Buffer) => packet[0] >> 4 === 4;

interface Fragment {
  readonly key: string;
  readonly offset: number;
  readonly isLast: boolean;
  readonly header: Buffer;
  readonly body: Buffer;
}

function fragmentOf(packet: Buffer): Fragment | undefined {
  if (isIPv4(packet)) {
    const field = packet.readUInt16BE(6) & 0x3fff;
    if (field === 0) return undefined;
    const key = packet.toString('hex', 4, 6) + packet.toString('hex', 12, 20);
    const [header, body] = [packet.subarray(0, 20), packet.subarray(20)];
    return { key, offset: 8 * (field & 0x1fff), isLast: field < 0x2000, header, body };
  }
  if (packet[6] !== FRAGMENT_HEADER) return undefined;
  const field = packet.readUInt16BE(42);
  const key = packet.toString('hex', 8, 40) + packet.toString('hex', 44, 48);
  const header = Buffer.from(packet.subarray(0, 40)).fill(packet[40], 6, 7);
  return { key, offset: field & ~7, isLast: !(field & 1), header, body: packet.subarray(48) };
}

function joined(header: Buffer, body: Buffer) {
  const bytes = Buffer.concat([header, body]);
  if (!isIPv4(bytes)) {
    bytes.writeUInt16BE(body.length, 4);
    return bytes;
  }
  bytes.writeUInt16BE(bytes.length, 2);
  bytes.writeUInt16BE(0, 6);
  return withHeaderChecksum(bytes);
}

/** Marks a whole packet in a field that NAT leaves alone: IPv4's identification, IPv6's flow label. */
export function withLabel(packet: Buffer, label: number) {
  packet.writeUInt16BE(label, isIPv4(packet) ? 4 : 2);
  return isIPv4(packet) ? withHeaderChecksum(packet) : packet;
}

function withHeaderChecksum(packet: Buffer) {
  packet.writeUInt16BE(0, 10);
  packet.writeUInt16BE(0xffff - sum(packet.subarray(0, 20)), 10);
  return packet;
}
