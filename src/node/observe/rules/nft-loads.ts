// The nftables expressions that only fill a register. Attribute numbers are those of nf_tables.h.
// What is listed here is the same for all packets of a flow, unless it says otherwise.
import type { Attributes } from '../../../datapath/netlink/message.ts';
import type { Family } from '../../../net/address.ts';
import { TCP_FLAGS } from './model.ts';
import {
  FLOW_PART,
  type Part,
  partsOfHeader,
  type Registers,
  UNKNOWN_PART,
  valueIn,
  varyingPart,
  wholeField,
} from './nft-registers.ts';
import { canVary } from './per-packet.ts';

export const VERDICT_REGISTER = 0;

const at = (offset: number, part: Part): Part => ({ ...part, offset });
const steady = (length: number): Part => wholeField('unknown', length);
const PORTS = [at(0, wholeField('sport', 2)), at(2, wholeField('dport', 2))];
const HEADERS = {
  link: [at(0, steady(12)), at(12, wholeField('etherType', 2))],
  IPv4: [
    at(0, { ...steady(2), varies: { name: 'ip ecn', bits: 0x0003n } }),
    at(6, { ...wholeField('fragment', 2), varies: { name: 'ip frag-off', bits: 0x4000n } }),
    at(8, steady(1)),
    at(9, wholeField('protocol', 1)),
    at(12, wholeField('saddr', 4)),
    at(16, wholeField('daddr', 4)),
  ],
  IPv6: [
    at(0, { ...steady(2), varies: { name: 'ip6 ecn or flowlabel', bits: 0x003fn } }),
    at(6, wholeField('protocol', 1)),
    at(7, steady(1)),
    at(8, wholeField('saddr', 16)),
    at(24, wholeField('daddr', 16)),
  ],
  tcp: [...PORTS, at(13, { ...wholeField('tcpFlags', 1), ...TCP_FLAGS })],
};

const steadyKeys = (...keys: number[]): Record<number, Part> =>
  Object.fromEntries(keys.map((key) => [key, UNKNOWN_PART]));
const META_KEYS: Readonly<Record<number, Part>> = {
  // The priority, owner, cgroup, realm, packet type, IPsec use, and more about the devices.
  ...steadyKeys(2, 8, 9, 10, 11, 13, 17, 18, 19, 21, 22, 23, 25, 26, 27, 28, 29, 33, 34),
  0: varyingPart('meta length'),
  1: wholeField('etherType', 2),
  3: wholeField('mark', 4, true),
  4: wholeField('device', 4, true),
  5: wholeField('device', 4, true),
  6: wholeField('deviceName', 16),
  7: wholeField('deviceName', 16),
  15: wholeField('family', 1),
  16: wholeField('protocol', 1),
};
const CT_KEYS: Readonly<Record<number, Part>> = {
  // The direction, mark, helper, addresses and zone.
  ...steadyKeys(1, 3, 6, 8, 9, 17, 19, 20, 21, 22),
  // The ports, labels and id.
  ...Object.fromEntries([11, 12, 13, 23].map((key) => [key, FLOW_PART])),
  0: wholeField('ctState', 4, true),
  2: wholeField('ctStatus', 4, true),
  7: wholeField('family', 1),
  10: wholeField('protocol', 1),
  14: varyingPart('ct packets'),
  15: varyingPart('ct bytes'),
};
const CT_ORIGINAL_KEYS: Readonly<Record<number, Part>> = {
  12: wholeField('originalDport', 2),
  19: wholeField('originalSaddr', 4),
  20: wholeField('originalDaddr', 4),
  21: wholeField('originalSaddr', 16),
  22: wholeField('originalDaddr', 16),
};

/** With the attribute that names their register. */
const STEADY_LOADS: Readonly<Record<string, number>> = { rt: 1, xfrm: 1, socket: 2, tunnel: 2 };

/** What a rule has tested so far, which says how to read a header. */
export interface Protocols {
  family: Family | undefined;
  isTcp: boolean;
}

export class Expression {
  readonly name: string;
  readonly data: Attributes;

  constructor(attributes: Attributes) {
    this.name = attributes.text(1) ?? '';
    this.data = attributes.nested(2);
  }

  has(type: number): boolean {
    return this.data.bytes(type) !== undefined;
  }

  number(type: number): number {
    return this.data.bigEndian(type) ?? 0;
  }

  text(type: number): string {
    return this.data.text(type) ?? '';
  }

  constant(type: number): Buffer {
    return this.data.nested(type).bytes(1) ?? Buffer.alloc(0);
  }
}

/** Undefined if the expression does anything else. */
export function loadOf(
  e: Expression,
  registers: Registers,
  { family, isTcp }: Protocols,
): [register: number, parts: Part[]] | undefined {
  const into = (type: number, ...parts: Part[]): [number, Part[]] | undefined =>
    e.has(type) ? [e.number(type), parts] : undefined;
  switch (e.name) {
    case 'payload': {
      const headers = [HEADERS.link, family && HEADERS[family], isTcp ? HEADERS.tcp : PORTS];
      return into(1, ...partsOfHeader(headers[e.number(2)] ?? [], e.number(3), e.number(4)));
    }
    case 'meta':
      return into(1, META_KEYS[e.number(2)] ?? varyingPart('a meta key such as time or random'));
    case 'ct': {
      const ofOriginal = e.has(3) && e.number(3) === 0 ? CT_ORIGINAL_KEYS[e.number(2)] : undefined;
      return into(1, ofOriginal ?? CT_KEYS[e.number(2)] ?? varyingPart('a ct key'));
    }
    case 'fib': {
      const [ADDRTYPE, DADDR, PRESENT] = [3, 0x2, 0x20];
      const isType = e.number(2) === ADDRTYPE && (e.number(3) & (DADDR | PRESENT)) === DADDR;
      return into(1, isType ? wholeField('daddrType', 4, true) : UNKNOWN_PART);
    }
    case 'exthdr': {
      // A packet with IP options or extension headers always crosses the stack.
      const [OPERATION, TCP_OPTION] = [6, 1];
      return into(1, e.number(OPERATION) === TCP_OPTION ? varyingPart('tcp option') : UNKNOWN_PART);
    }
    case 'numgen':
      return into(1, varyingPart(e.name, true));
    case 'bitwise': {
      const parts = registers.read(e.number(1));
      const isPlainMask = e.number(6) === 0 && !e.constant(5).some(Boolean);
      const masked = parts.map((part) => ({
        ...part,
        mask: (part.mask ?? -1n) & valueIn(e.constant(4), part),
      }));
      return into(2, ...(isPlainMask ? masked : [derivedFrom(parts)]));
    }
    case 'byteorder':
      return into(
        2,
        ...registers.read(e.number(1)).map((part) => ({ ...part, hostOrder: !part.hostOrder })),
      );
    case 'hash':
      return into(2, e.has(1) ? derivedFrom(registers.read(e.number(1))) : FLOW_PART);
    case 'immediate':
      return e.number(1) === VERDICT_REGISTER ? undefined : into(1, UNKNOWN_PART);
    default: {
      const register = STEADY_LOADS[e.name];
      return register === undefined
        ? undefined
        : into(register, e.name === 'socket' ? FLOW_PART : UNKNOWN_PART);
    }
  }
}

export function derivedFrom(parts: readonly Part[]): Part {
  const { name, isStateful } = parts.find(canVary)?.varies ?? {};
  if (name !== undefined) return varyingPart(name, isStateful);
  // Only a test on the field itself can be followed into a short flow.
  if (parts.some(({ field }) => field === 'ctStatus' || field === 'tcpFlags'))
    return varyingPart('a value computed from flags');
  return parts.some(isOfFlow) ? FLOW_PART : UNKNOWN_PART;
}

export function isOfFlow({ field }: Part): boolean {
  return field === 'flow' || field === 'dport';
}
