import { type Address, addressBytes, familyOf, parseAddress, readAddress } from './address.ts';

/** A network with its host bits cleared. `length` counts bits of the address's own family. */
export interface Cidr {
  readonly address: Address;
  readonly length: number;
}

const IPV4_MAPPED_BITS = 96;

/** Host bits are allowed and cleared, as in Kubernetes. */
export function parseCidr(text: string): Cidr | undefined {
  const [, host = '', bits = ''] = /^([^/]+)\/(\d{1,3})$/.exec(text) ?? [];
  const address = parseAddress(host);
  if (address === undefined) return undefined;

  const wideLength = Number(bits) + (host.includes(':') ? 0 : IPV4_MAPPED_BITS);
  return wideLength <= 128 ? cidrFromWide(maskAddress(address, wideLength), wideLength) : undefined;
}

export function formatCidr(cidr: Cidr): string {
  return `${cidr.address}/${cidr.length}`;
}

/** The prefix length over the 16-byte form of the address. */
export function wideLengthOf(cidr: Cidr): number {
  return cidr.length + (familyOf(cidr.address) === 'IPv4' ? IPV4_MAPPED_BITS : 0);
}

export function cidrFromWide(address: Address, wideLength: number): Cidr {
  return { address, length: wideLength - (familyOf(address) === 'IPv4' ? IPV4_MAPPED_BITS : 0) };
}

export function cidrContains(cidr: Cidr, address: Address): boolean {
  return (
    familyOf(cidr.address) === familyOf(address) &&
    maskAddress(address, wideLengthOf(cidr)) === cidr.address
  );
}

function maskAddress(address: Address, wideLength: number): Address {
  const bytes = addressBytes(address);
  bytes.forEach((byte, index) => {
    const kept = Math.min(8, Math.max(0, wideLength - 8 * index));
    bytes[index] = byte & (0xff00 >> kept);
  });
  return readAddress(bytes);
}
