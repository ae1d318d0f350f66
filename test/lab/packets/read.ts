// Reads the packets that a tap has seen.
import { PROTOCOL_NUMBERS, readAddress } from '../../../src/net/address.ts';
import { crc32c, type End, pseudoHeader, sum } from '../../packet/wire.ts';

export interface Ends {
  readonly from: End;
  readonly to: End;
}

export interface Packet {
  /** The ports mean nothing unless the protocol has ports. */
  readonly ends: Ends;
  /** With options or extension headers. */
  readonly headerBytes: number;
  /** From the transport header on. */
  readonly segment: Buffer;
  /** Whether every checksum is right. One that is left to a device counts as wrong. */
  readonly intact: boolean;
  readonly error?: { readonly kind: string; readonly quoted: Packet };
}

interface Header extends Pick<Packet, 'headerBytes' | 'intact'> {
  readonly source: string;
  readonly destination: string;
  readonly protocol: number;
}

export const EXTENSION = { HOP_BY_HOP: 0, ROUTING: 43, DESTINATION: 60 };
const ICMP = 1;

/** By protocol, type and code. */
const ERRORS: Readonly<Record<string, string>> = {
  '1 3 3': 'port unreachable',
  '1 11 0': 'time exceeded',
  '58 1 4': 'port unreachable',
  '58 3 0': 'time exceeded',
};

export function reversed({ from, to }: Ends): Ends {
  return { from: to, to: from };
}

export function readPacket(bytes: Buffer): Packet {
  const header = bytes.readUInt8() >> 4 === 4 ? readIPv4(bytes) : readIPv6(bytes);
  const segment = bytes.subarray(header.headerBytes);
  const ports = Buffer.concat([segment], 4);
  const kind = ERRORS[[header.protocol, segment[0], segment[1]].join(' ')];
  return {
    ends: {
      from: [header.source, ports.readUInt16BE(0)],
      to: [header.destination, ports.readUInt16BE(2)],
    },
    headerBytes: header.headerBytes,
    segment,
    intact: header.intact && isIntact(header, segment),
    error: kind === undefined ? undefined : { kind, quoted: readPacket(segment.subarray(8)) },
  };
}

function isIntact({ source, destination, protocol }: Header, segment: Buffer): boolean {
  if (protocol === PROTOCOL_NUMBERS.SCTP) {
    if (segment.length < 12) return false;
    return segment.readUInt32LE(8) === crc32c(Buffer.from(segment).fill(0, 8, 12));
  }
  if (protocol === ICMP) return sum(segment) === 0xffff;
  return sum(pseudoHeader(source, destination, protocol, segment.length), segment) === 0xffff;
}

function readIPv4(bytes: Buffer): Header {
  const headerBytes = 4 * (bytes.readUInt8() & 0xf);
  return {
    source: bytes.subarray(12, 16).join('.'),
    destination: bytes.subarray(16, 20).join('.'),
    protocol: bytes.readUInt8(9),
    headerBytes,
    intact: sum(bytes.subarray(0, headerBytes)) === 0xffff,
  };
}

/** A fragment's protocol is that of the fragment header. */
function readIPv6(bytes: Buffer): Header {
  let [protocol, headerBytes] = [bytes.readUInt8(6), 40];
  while (Object.values(EXTENSION).includes(protocol)) {
    protocol = bytes.readUInt8(headerBytes);
    headerBytes += 8 * (1 + bytes.readUInt8(headerBytes + 1));
  }
  const [source, destination] = [readAddress(bytes, 8), readAddress(bytes, 24)];
  return { source, destination, protocol, headerBytes, intact: true };
}
