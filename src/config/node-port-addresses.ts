// `nodePortAddresses`: which of the node's addresses serve NodePorts and health-check node ports.
import { type Address, type Family, familyOf } from '../net/address.ts';
import { type Cidr, cidrFromWide } from '../net/cidr.ts';
import { cidr, type ValueType } from './values.ts';

const KEYWORDS = ['primary', 'localhost', 'all'] as const;

export type NodePortSelector = (typeof KEYWORDS)[number] | Cidr;

const EVERYTHING: Readonly<Record<Family, Cidr>> = {
  IPv4: { address: '0.0.0.0', length: 0 },
  IPv6: { address: '::', length: 0 },
};
const LOOPBACK: Readonly<Record<Family, Cidr>> = {
  IPv4: { address: '127.0.0.0', length: 8 },
  IPv6: { address: '::1', length: 128 },
};

export const nodePortSelector: ValueType<NodePortSelector> = {
  placeholder: 'CIDR|primary|localhost|all',
  expected: 'a CIDR, primary, localhost or all',
  shape: 'string',
  parse: (given) => KEYWORDS.find((keyword) => keyword === given) ?? cidr.parse(given),
  format: (selector) => (typeof selector === 'string' ? selector : cidr.format(selector)),
};

/**
 * The ranges that serve NodePorts in one family, given the node's primary IP in it. As in
 * kube-proxy, a family that the selectors say nothing of is unrestricted: it gets a /0.
 */
export function nodePortRanges(
  selectors: readonly NodePortSelector[],
  family: Family,
  primaryIP: Address | undefined,
): Cidr[] {
  const ranges = selectors.flatMap((selector) => {
    if (selector === 'all') return EVERYTHING[family];
    if (selector === 'localhost') return LOOPBACK[family];
    if (selector === 'primary') return primaryIP === undefined ? [] : cidrFromWide(primaryIP, 128);
    return familyOf(selector.address) === family ? selector : [];
  });
  return ranges.length > 0 ? ranges : [EVERYTHING[family]];
}
