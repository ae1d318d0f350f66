// Recognises a probe and what answers it. NAT may change every address and port on the way, so a
// probe is known by its token: the SYN's sequence number, or the datagram's payload.
import { type Address, readAddress } from '../net/address.ts';
import type { IcmpError, ProbePacket } from './reports.ts';

const IP = { ICMP: 1, IPIP: 4, TCP: 6, UDP: 17, IPV6: 41, ICMPV6: 58 };
const TCP = { SYN: 0x02, RST: 0x04, ACK: 0x10 };
const UDP_HEADER = 8;
const ICMP_HEADER = 8;
/** VXLAN's header, or Geneve's without options, and the inner Ethernet header. */
const OVERLAY_HEADERS = 8 + 14;
const IPV4_MAPPED = Buffer.from('00000000000000000000ffff', 'hex');

/** The type "destination unreachable", and its codes. Any other code stands for a filter. */
const UNREACHABLE: Partial<Record<number, { type: number; codes: Record<number, IcmpError> }>> = {
  [IP.ICMP]: { type: 3, codes: { 0: 'no-route', 1: 'host-unreachable', 3: 'port-unreachable' } },
  [IP.ICMPV6]: { type: 1, codes: { 0: 'no-route', 3: 'host-unreachable', 4: 'port-unreachable' } },
};

interface IpPacket {
  readonly protocol: number;
  readonly source: Address;
  readonly destination: Address;
  /** At least eight bytes. */
  readonly payload: Buffer;
}

/** `bytes` start at the network header. Undefined for any packet that is not the probe's. */
export function recognise(bytes: Buffer, token: number): ProbePacket | undefined {
  const packet = parseIp(bytes);
  if (!packet) return undefined;
  const { protocol, source, destination, payload } = packet;
  if (protocol === IP.IPIP || protocol === IP.IPV6) return recognise(payload, token);

  const kind = kindOf(packet, token);
  if (!kind) {
    const inner = payload.subarray(UDP_HEADER + OVERLAY_HEADERS);
    return protocol === IP.UDP ? recognise(inner, token) : undefined;
  }
  const portAt = (offset: number): number =>
    UNREACHABLE[protocol] ? 0 : payload.readUInt16BE(offset);
  return {
    kind,
    source: { address: source, port: portAt(0) },
    destination: { address: destination, port: portAt(2) },
  };
}

function kindOf(packet: IpPacket, token: number): ProbePacket['kind'] | undefined {
  const { protocol, payload } = packet;
  const unreachable = UNREACHABLE[protocol];
  if (unreachable) {
    const quoted = parseIp(payload.subarray(ICMP_HEADER));
    if (payload[0] !== unreachable.type || !quoted || !bearsToken(quoted, token)) return undefined;
    return unreachable.codes[payload.readUInt8(1)] ?? 'prohibited';
  }
  if (bearsToken(packet, token)) return 'request';

  const flags = payload[13] ?? 0;
  if (protocol !== IP.TCP || !(flags & TCP.ACK)) return undefined;
  if (payload.readUInt32BE(8) !== (token + 1) >>> 0) return undefined;
  if (flags & TCP.RST) return 'reset';
  return flags & TCP.SYN ? 'answer' : undefined;
}

function bearsToken({ protocol, payload }: IpPacket, token: number): boolean {
  if (protocol === IP.TCP) return payload.readUInt32BE(4) === token;
  if (protocol !== IP.UDP || payload.length < UDP_HEADER + 4) return false;
  return payload.readUInt32BE(UDP_HEADER) === token;
}

function parseIp(bytes: Buffer): IpPacket | undefined {
  const first = bytes[0] ?? 0;
  const version = first >> 4;
  const length = version === 4 ? (first & 0xf) * 4 : 40;
  if ((version !== 4 && version !== 6) || length < 20 || bytes.length < length + 8) {
    return undefined;
  }
  const ipv4At = (offset: number): Address =>
    readAddress(Buffer.concat([IPV4_MAPPED, bytes.subarray(offset, offset + 4)]));
  return {
    protocol: bytes.readUInt8(version === 4 ? 9 : 6),
    source: version === 4 ? ipv4At(12) : readAddress(bytes, 8),
    destination: version === 4 ? ipv4At(16) : readAddress(bytes, 24),
    payload: bytes.subarray(length),
  };
}
