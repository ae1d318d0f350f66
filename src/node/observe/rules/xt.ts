// The matches and targets of iptables, which both back ends store as the same C structures.
import type { Family } from '../../../net/address.ts';
import {
  ACCEPT,
  CT_STATE,
  CT_STATUS,
  DROP,
  equals,
  type Key,
  type Match,
  numberOf,
  TCP_FLAGS,
  UNKNOWN,
  UNKNOWN_OF_FLOW,
  varying,
  within,
} from './model.ts';
import type { Step } from './per-packet.ts';
import { type Range, Values } from './values.ts';

export interface Extension {
  readonly name: string;
  readonly revision: number;
  readonly info: Buffer;
  readonly family: Family;
}

const u16 = (info: Buffer, at: number): bigint => BigInt(info.readUInt16LE(at));
const flag = (info: Buffer, at: number, bit: number): boolean => (info.readUInt8(at) & bit) !== 0;

export function cString(bytes: Buffer): string {
  return bytes.toString().split('\0', 1)[0] ?? '';
}

export function addressAt(info: Buffer, at: number, family: Family): bigint {
  return numberOf(info.subarray(at, at + (family === 'IPv4' ? 4 : 16)));
}

/** xt_tcp, xt_udp and xt_sctp_info begin alike. */
function portRanges(info: Buffer, isInverted: (bit: number) => boolean): Match[] {
  return (['sport', 'dport'] as const).flatMap((field, i) => {
    const range: Range = [u16(info, 4 * i), u16(info, 4 * i + 2)];
    return range[0] === 0n && range[1] === 0xffffn
      ? []
      : within({ field }, [range], isInverted(1 << i));
  });
}

function sctp({ info }: Extension): Match[] {
  const [DESTINATION, FLAGS, INVERTED] = [2, 284, 288];
  // Unlike the others, it has the destination first.
  const range: Range = [u16(info, 0), u16(info, 2)];
  const port = within({ field: 'dport' }, [range], flag(info, INVERTED, DESTINATION));
  return flag(info, FLAGS, DESTINATION) ? [port, UNKNOWN] : [UNKNOWN];
}

function multiport({ info }: Extension): Match[] {
  const [PORTS, IS_RANGE, INVERTED] = [2, 32, 47];
  const ranges: Range[] = [];
  for (let i = 0; i < info.readUInt8(1); i++) {
    const low = u16(info, PORTS + 2 * i);
    if (flag(info, IS_RANGE + i, 1)) i++;
    ranges.push([low, u16(info, PORTS + 2 * i)]);
  }
  const negated = flag(info, INVERTED, 1);
  const field = (['sport', 'dport'] as const)[info.readUInt8(0)];
  if (field) return [within({ field }, ranges, negated)];
  const either = [
    ...ranges.map((range) => ({ ranges: [range, undefined] })),
    ...ranges.map((range) => ({ ranges: [undefined, range] })),
  ];
  return [{ keys: [{ field: 'dport' }, { field: 'sport' }], values: new Values(either), negated }];
}

function iprange({ info, family }: Extension): Match[] {
  const FLAGS = 64;
  return (['saddr', 'daddr'] as const).flatMap((field, i) => {
    const range: Range = [addressAt(info, 32 * i, family), addressAt(info, 32 * i + 16, family)];
    return flag(info, FLAGS, 1 << i)
      ? within({ field }, [range], flag(info, FLAGS, 0x10 << i))
      : [];
  });
}

function addrtype({ info }: Extension): Match[] {
  const ROUTE_TYPES = 12;
  const types = Array.from({ length: ROUTE_TYPES }, (_, type) => BigInt(type))
    .filter((type) => u16(info, 2) & (1n << type))
    .map((type): Range => [type, type]);
  const destination =
    types.length > 0 ? [within({ field: 'daddrType' }, types, flag(info, 4, 2))] : [];
  return u16(info, 0) ? [...destination, UNKNOWN] : destination;
}

/** Any of the states in xt_conntrack's mask, where SNAT and DNAT count as states. */
function anyState(mask: bigint, negated: boolean): Match {
  const [ORDINARY, SNAT, DNAT, UNTRACKED] = [0xfn, 0x40n, 0x80n, 0x100n];
  const states = (mask & ORDINARY) | (mask & UNTRACKED ? CT_STATE.untracked : 0n);
  const nat = (mask & SNAT ? CT_STATUS.snat : 0n) | (mask & DNAT ? CT_STATUS.dnat : 0n);
  // Beside NAT, the other states are one more bit that may or may not be set.
  const key: Key = nat
    ? { field: 'ctStatus', mask: nat | (states ? CT_STATUS.confirmed : 0n) }
    : { field: 'ctState', mask: states };
  return equals(key, 0n, !negated);
}

function conntrack({ info, revision, family }: Extension): Match[] {
  const AT = {
    address: 32,
    mask: 48,
    port: 140,
    flags: 146,
    inverted: 148,
    states: 150,
    lastPort: 156,
  };
  const [STATE, ADDRESS, EXPIRES, PORT, STATE_ALIAS] = [0x1n, 0x8n, 0x80n, 0x200n, 0x2000n];
  const [STATUS, CLIENT_PORTS] = [0x40n, 0x900n];
  const flags = u16(info, AT.flags);
  const isInverted = (bit: bigint): boolean => (u16(info, AT.inverted) & bit) !== 0n;
  const matches = flags & ~(STATE | ADDRESS | PORT | STATE_ALIAS) ? [UNKNOWN] : [];
  if (flags & CLIENT_PORTS) matches.push(UNKNOWN_OF_FLOW);
  if (flags & STATUS) matches.push({ ...UNKNOWN, keys: [{ field: 'ctStatus' }] });
  if (flags & EXPIRES) matches.push(varying('ctexpire', false));
  if (flags & STATE)
    matches.push(anyState(u16(info, AT.states) & (revision > 1 ? -1n : 0xffn), isInverted(STATE)));
  if (flags & ADDRESS) {
    const mask = addressAt(info, AT.mask, family);
    matches.push(
      equals(
        { field: 'originalDaddr', mask },
        addressAt(info, AT.address, family) & mask,
        isInverted(ADDRESS),
      ),
    );
  }
  if (flags & PORT) {
    const single = BigInt(info.readUInt16BE(AT.port));
    const range: Range =
      revision > 2 ? [u16(info, AT.port), u16(info, AT.lastPort)] : [single, single];
    matches.push(within({ field: 'originalDport' }, [range], isInverted(PORT)));
  }
  return matches;
}

function set({ info, revision }: Extension): Match[] {
  /** Where the later revisions say how to compare an element's counters. */
  const comparisons = { 3: [8, 24], 4: [16, 32] }[revision] ?? [];
  const values = { kind: 'ipset', index: info.readUInt16LE(0) } as const;
  const usesCounters = comparisons.some((at) => info.readUInt8(at) !== 0);
  // The set's type is not in the rule, so any dimension of the destination may be its address.
  const dimensions = [1, 2, 3].slice(0, info.readUInt8(2));
  const field = dimensions.some((each) => !flag(info, 3, 1 << each)) ? 'daddr' : 'saddr';
  const match: Match = { keys: [{ field }], values, negated: flag(info, 3, 1) };
  return usesCounters ? [match, varying('ipset counters', true)] : [match];
}

function tcp({ info }: Extension): Match[] {
  const [OPTION, MASK, FLAGS, INVERTED] = [8, 9, 10, 11];
  const matches = portRanges(info, (bit) => flag(info, INVERTED, bit));
  const [mask, flags] = [BigInt(info.readUInt8(MASK)), BigInt(info.readUInt8(FLAGS))];
  if (mask) matches.push(equals({ ...TCP_FLAGS, mask }, flags, flag(info, INVERTED, 4)));
  if (info.readUInt8(OPTION)) matches.push(varying('tcp-option', false));
  return matches;
}

const MATCHES: Readonly<Record<string, (extension: Extension) => Match[]>> = {
  comment: () => [],
  udp: ({ info }) => portRanges(info, (bit) => flag(info, 8, bit)),
  mark: ({ info }) => [
    equals(
      { field: 'mark', mask: BigInt(info.readUInt32LE(4)) },
      BigInt(info.readUInt32LE(0)),
      flag(info, 8, 1),
    ),
  ],
  state: ({ info }) => [equals({ field: 'ctState', mask: u16(info, 0) }, 0n, true)],
  tcp,
  sctp,
  multiport,
  iprange,
  addrtype,
  conntrack,
  set,
};
/** The allow-list of the matches that are not decoded. The last two of each are ebtables'. */
const STEADY_MATCHES = new Set([
  ...['cgroup', 'connmark', 'devgroup', 'dscp', 'helper', 'hl', 'mac'],
  ...['owner', 'physdev', 'pkttype', 'policy', 'realm', 'rpfilter', 'ttl'],
  ...['mark_m', 'among'],
]);
const MATCHES_OF_FLOW = new Set(['connlabel', 'ipvs', 'socket', 'ip', 'ip6']);
/** Each fails for a packet that lacks its IPv6 extension header. */
const EXTENSION_HEADERS = new Set(['rt', 'frag', 'hbh', 'dst']);
/** Off the allow-list, but testing a packet changes nothing. */
const STATELESS_MATCHES = new Set([
  ...['bpf', 'connbytes', 'cpu', 'ecn', 'length', 'string', 'tcpmss', 'time', 'tos', 'u32'],
]);
/** Their first revisions have other layouts, which no iptables of the last decade writes. */
const REVISED = new Set(['mark', 'multiport', 'iprange', 'addrtype', 'conntrack', 'set']);

export function decodeMatch(extension: Extension): Match[] {
  const { name, revision } = extension;
  if (STEADY_MATCHES.has(name)) return [UNKNOWN];
  if (MATCHES_OF_FLOW.has(name) || (revision === 0 && REVISED.has(name))) return [UNKNOWN_OF_FLOW];
  if (EXTENSION_HEADERS.has(name)) return [equals({ field: 'hasExtensionHeader' }, 1n), UNKNOWN];
  return MATCHES[name]?.(extension) ?? [varying(name, !STATELESS_MATCHES.has(name))];
}

/** The allow-list of targets, by whether they end the chain. */
const STEADY_TARGETS = new Set(['MARK', 'CONNMARK', 'CLASSIFY', 'CT', 'NOTRACK', 'TTL', 'HL']);
const FINAL_TARGETS = new Set(['DNAT', 'SNAT', 'MASQUERADE', 'REDIRECT', 'NETMAP', 'TPROXY']);
/** Off the allow-list, and known not to end the chain. */
const PASSING_TARGETS = new Set(['LOG', 'NFLOG', 'TRACE', 'AUDIT', 'SET', 'TEE', 'TCPMSS']);

export function decodeTarget({ name }: Extension): Step[] {
  if (name === 'REJECT') return [{ ...DROP, name }];
  if (STEADY_TARGETS.has(name)) return [{ name }];
  if (FINAL_TARGETS.has(name)) return [{ ...ACCEPT, name }];
  const action = { name, isPerPacket: true };
  // Any other may accept the packet, or may not.
  return PASSING_TARGETS.has(name) ? [action] : [action, UNKNOWN, { ...ACCEPT, name }];
}
