import { addressBytes } from '../../src/net/address.ts';

export const FRAME_BYTES = 64;
const IP_START = 14;
const UDP_START = 34;

export interface End {
  readonly mac: string;
  readonly address: string;
  readonly port: number;
}

/** An Ethernet frame holding an IPv4 UDP datagram, with both checksums right. */
export function udpFrame(from: End, to: End): Buffer {
  const frame = Buffer.alloc(FRAME_BYTES, 'x');
  frame.write(`${to.mac}${from.mac}0800`.replaceAll(':', ''), 'hex');

  const ip = frame.subarray(IP_START, UDP_START).fill(0);
  ip.write('4500', 'hex');
  ip.writeUInt16BE(FRAME_BYTES - IP_START, 2);
  ip.write('40004011', 6, 'hex'); // Don't fragment, TTL 64, UDP.
  ip.set(addressBytes(from.address).subarray(12), 12);
  ip.set(addressBytes(to.address).subarray(12), 16);
  ip.writeUInt16BE(checksum(ip), 10);

  const udp = frame.subarray(UDP_START);
  [from.port, to.port, udp.length, 0].forEach((field, i) => udp.writeUInt16BE(field, 2 * i));
  const pseudoHeader = Buffer.from([...ip.subarray(12), 0, 17, 0, udp.length]);
  udp.writeUInt16BE(checksum(Buffer.concat([pseudoHeader, udp])) || 0xffff, 6);
  return frame;
}

function checksum(bytes: Buffer): number {
  let sum = 0;
  for (let offset = 0; offset < bytes.length; offset += 2) sum += bytes.readUInt16BE(offset);
  return 0xffff - (sum % 0xffff || 0xffff);
}
