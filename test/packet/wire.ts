// Builds packets from scratch, every checksum included. A test compares the datapath's output with
// one of these byte for byte, so the datapath's incremental arithmetic is checked independently.
import { addressBytes, familyOf, type Protocol, PROTOCOL_NUMBERS } from '../../src/net/address.ts';

export type End = readonly [address: string, port: number];

export const TCP = { FIN: 0x01, SYN: 0x02, RST: 0x04, ACK: 0x10 };
export const SCTP = { DATA: 0, INIT: 1, INIT_ACK: 2, ABORT: 6 };

export interface Segment {
  protocol: Protocol;
  from: End;
  to: End;
  /** TCP's flags, or SCTP's chunk type. */
  flags?: number;
  /** TCP's sequence number, or SCTP's verification tag. */
  sequence?: number;
  acknowledged?: number;
  window?: number;
  /** TCP's, in whole words. */
  options?: Buffer;
  payload?: Buffer;
  /** `unfinished` is the pseudo-header's sum alone, as a virtual device leaves it. */
  checksum?: 'none' | 'unfinished';
  hops?: number;
  /** Eight-byte units of IPv4 options, or that many IPv6 extension headers. */
  extras?: number;
  /** The types of more IPv6 extension headers, to go before those. */
  extensions?: number[];
  mayFragment?: boolean;
}

interface Network {
  hops?: number;
  extras?: number;
  extensions?: number[];
  mayFragment?: boolean;
  fragment?: { id: number; offset: number; more: boolean };
}

const isIPv6 = (address: string) => familyOf(address) === 'IPv6';
const bytesOf = (address: string) => addressBytes(address).subarray(isIPv6(address) ? 0 : 12);
const be16 = (value: number) => Buffer.from([value >> 8, value]);
const be32 = (value: number) => Buffer.concat([be16(value >>> 16), be16(value)]);

export function sum(...parts: Buffer[]) {
  const bytes = Buffer.concat([...parts, Buffer.alloc(1)]);
  let total = 0;
  for (let i = 0; i + 1 < bytes.length; i += 2) total += bytes.readUInt16BE(i);
  while (total > 0xffff) total = (total & 0xffff) + (total >>> 16);
  return total;
}

export function crc32c(bytes: Buffer) {
  let crc = 0xffffffff;
  for (const byte of bytes) {
    crc ^= byte;
    for (let bit = 0; bit < 8; bit++) crc = crc & 1 ? (crc >>> 1) ^ 0x82f63b78 : crc >>> 1;
  }
  return ~crc >>> 0;
}

export function pseudoHeader(from: string, to: string, protocol: number, length: number) {
  return Buffer.concat([bytesOf(from), bytesOf(to), be16(protocol), be16(length)]);
}

function ipv4(from: string, to: string, protocol: number, body: Buffer, network: Network) {
  const { hops = 64, extras = 0, mayFragment, fragment } = network;
  const size = 20 + 8 * extras;
  const whole = mayFragment ? 0 : 0x4000;
  const header = Buffer.concat([
    Buffer.from([0x40 | (size / 4), 0]),
    be16(size + body.length),
    be16(fragment?.id ?? 0),
    be16(fragment ? (fragment.more ? 0x2000 : 0) | (fragment.offset / 8) : whole),
    Buffer.from([hops, protocol, 0, 0]),
    bytesOf(from),
    bytesOf(to),
    Buffer.alloc(8 * extras, 1),
  ]);
  header.writeUInt16BE(0xffff - sum(header), 10);
  return Buffer.concat([header, body]);
}

function ipv6(from: string, to: string, protocol: number, body: Buffer, network: Network) {
  const { hops = 64, extras = 0, fragment } = network;
  let [next, rest] = [protocol, body];
  const prepend = (type: number, sixBytes: Buffer[]) => {
    [next, rest] = [type, Buffer.concat([Buffer.from([next, 0]), ...sixBytes, rest])];
  };
  if (fragment) prepend(44, [be16(fragment.offset | Number(fragment.more)), be32(fragment.id)]);
  for (let i = 0; i < extras; i++) prepend(60, [Buffer.from([1, 4, 0, 0, 0, 0])]);
  for (const type of [...(network.extensions ?? [])].reverse()) prepend(type, [Buffer.alloc(6)]);
  const start = [be32(0x60000000), be16(rest.length), Buffer.from([next, hops])];
  return Buffer.concat([...start, bytesOf(from), bytesOf(to), rest]);
}

function ip(from: string, to: string, protocol: number, body: Buffer, network: Network = {}) {
  return (isIPv6(from) ? ipv6 : ipv4)(from, to, protocol, body, network);
}

function transport(segment: Segment) {
  const { protocol, from, to, sequence = 0, acknowledged = 0, payload = Buffer.alloc(0) } = segment;
  const ports = [be16(from[1]), be16(to[1])];
  if (protocol === 'SCTP') {
    const chunk = [Buffer.from([segment.flags ?? SCTP.INIT, 0]), be16(4 + payload.length), payload];
    const bytes = Buffer.concat([...ports, be32(sequence), be32(0), ...chunk]);
    if (!segment.checksum) bytes.writeUInt32LE(crc32c(bytes), 8);
    return bytes;
  }

  const { options = Buffer.alloc(0) } = segment;
  const flags = be16(((5 + options.length / 4) << 12) | (segment.flags ?? TCP.SYN));
  const header =
    protocol === 'UDP'
      ? [be16(8 + payload.length), be16(0)]
      : [be32(sequence), be32(acknowledged), flags, be16(segment.window ?? 65535), be32(0)];
  const bytes = Buffer.concat([...ports, ...header, options, payload]);
  const pseudo = pseudoHeader(from[0], to[0], PROTOCOL_NUMBERS[protocol], bytes.length);
  const finished = 0xffff - sum(pseudo, bytes) || (protocol === 'UDP' ? 0xffff : 0);
  const checksum = { none: 0, unfinished: sum(pseudo), finished }[segment.checksum ?? 'finished'];
  bytes.writeUInt16BE(checksum, protocol === 'UDP' ? 6 : 16);
  return bytes;
}

/** An IP packet, with no link header. */
export function build(segment: Segment) {
  const { from, to, protocol } = segment;
  return ip(from[0], to[0], PROTOCOL_NUMBERS[protocol], transport(segment), segment);
}

export function fragmentsOf(segment: Segment, id: number, size: number) {
  const body = transport(segment);
  return Array.from({ length: Math.ceil(body.length / size) }, (_, i) => {
    const offset = i * size;
    const fragment = { id, offset, more: offset + size < body.length };
    const piece = body.subarray(offset, offset + size);
    const protocol = PROTOCOL_NUMBERS[segment.protocol];
    return ip(segment.from[0], segment.to[0], protocol, piece, { ...segment, fragment });
  });
}

/** For a fragment with no other extension header. */
export function fragmentIdOf(packet: Buffer) {
  return packet.readUInt8(0) >> 4 === 6 ? packet.readUInt32BE(44) : packet.readUInt16BE(4);
}

export type IcmpKind = 'port unreachable' | 'host unreachable' | 'redirect' | { tooBigFor: number };

export function icmp(from: string, to: string, kind: IcmpKind, quoted: Buffer) {
  const v6 = isIPv6(from);
  let head;
  if (kind === 'port unreachable') head = [be16(v6 ? 0x0104 : 0x0303), be16(0), be32(0)];
  else if (kind === 'host unreachable') head = [be16(v6 ? 0x0103 : 0x0301), be16(0), be32(0)];
  else if (kind !== 'redirect') head = [be16(v6 ? 0x0200 : 0x0304), be16(0), be32(kind.tooBigFor)];
  else if (!v6) head = [be16(0x0501), be16(0), be32(0)];
  else
    head = [
      be16(0x8900),
      Buffer.alloc(38),
      be16(0x0201),
      Buffer.alloc(6),
      be16(0x0408),
      Buffer.alloc(6),
    ];

  const bytes = Buffer.concat([...head, quoted]);
  const covered = v6 ? [pseudoHeader(from, to, 58, bytes.length), bytes] : [bytes];
  bytes.writeUInt16BE(0xffff - sum(...covered), 2);
  return ip(from, to, v6 ? 58 : 1, bytes, { mayFragment: true });
}

/** What a device does to a packet whose checksum is unfinished. */
export function finishChecksum(packet: Buffer, start: number, field: number) {
  const finished = Buffer.from(packet);
  finished.writeUInt16BE(0xffff - sum(packet.subarray(start)), start + field);
  return finished;
}

/** The source port of a packet that has no options or extension headers. */
export function sourcePortOf(packet: Buffer) {
  return packet.readUInt16BE(packet.readUInt8(0) >> 4 === 6 ? 40 : 20);
}

/** The segment that answers this one: for TCP and SCTP, the second of the handshake. */
export function answerTo(segment: Segment, rest: Partial<Segment> = {}): Segment {
  const flags = segment.protocol === 'SCTP' ? SCTP.INIT_ACK : TCP.SYN | TCP.ACK;
  const acknowledged = (segment.sequence ?? 0) + 1;
  return {
    ...segment,
    from: segment.to,
    to: segment.from,
    flags,
    sequence: 9000,
    acknowledged,
    ...rest,
  };
}
