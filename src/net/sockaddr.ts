import { endianness } from 'node:os';
import { type Address, addressBytes, familyOf } from './address.ts';

const AF_INET = 2;
const AF_INET6 = 10;

/** Linux's `struct sockaddr_in` or `struct sockaddr_in6`. */
export function sockaddrOf(address: Address, port = 0): Buffer {
  const isIPv4 = familyOf(address) === 'IPv4';
  const bytes = Buffer.alloc(isIPv4 ? 16 : 28);
  bytes[`writeUInt16${endianness()}`](isIPv4 ? AF_INET : AF_INET6);
  bytes.writeUInt16BE(port, 2);
  addressBytes(address).copy(bytes, isIPv4 ? 4 : 8, isIPv4 ? 12 : 0);
  return bytes;
}
