// A hold keeps some flows on the stack, because something there must see all their packets. The
// programs and the reports read the same pinned list.
import type { AgentConfig } from '../../config/agent-config.ts';
import {
  addressBytes,
  type Family,
  familyOf,
  PROTOCOL_NUMBERS,
  readAddress,
} from '../../net/address.ts';
import { printable } from '../../printable.ts';
import { nameOf } from '../maps/codec.ts';
import { type FastHold, HoldReason as Reason, HoldTraffic } from '../maps/layout.gen.ts';
import type { Tables } from '../maps/table.ts';

export type HoldReason = AgentConfig['shortCutDespite'][number];

/**
 * `unanswered` includes flows that are not tracked, `short` is young TCP connections and the answers
 * to UDP queries, and `tunnel` is VXLAN's outer packets.
 */
export const ALL_TRAFFIC = ['answered', 'unanswered', 'short', 'tunnel'] as const;
export type Traffic = (typeof ALL_TRAFFIC)[number];

/** Each condition is on either end of a flow, before NAT or after it. */
export interface Scope {
  /** As 128 bits, with IPv4 mapped. */
  readonly address?: { readonly bits: bigint; readonly mask: bigint } | undefined;
  readonly ports?: readonly [lowest: number, highest: number] | undefined;
  readonly device?: number | undefined;
}

export interface Hold extends Scope {
  readonly reason: HoldReason;
  /** Names the rule, setting or capture. */
  readonly cause: string;
  readonly traffic: readonly Traffic[];
  readonly family?: Family | undefined;
  readonly protocol?: 'TCP' | 'UDP' | undefined;
}

export interface HoldReport {
  readonly reason: string;
  readonly cause: string;
  /** Such as `all flows` or `UDP flows of 10.244.1.5`. */
  readonly flows: string;
  /** Whether it can cover an ordinary flow: one that is tracked and answered. */
  readonly isOrdinary: boolean;
}

const REASONS = { rules: Reason.RULES, accounting: Reason.ACCOUNTING, capture: Reason.CAPTURE };
const TRAFFIC = {
  answered: HoldTraffic.ANSWERED,
  unanswered: HoldTraffic.UNANSWERED,
  short: HoldTraffic.SHORT,
  tunnel: HoldTraffic.TUNNEL,
};
const IP_VERSIONS = { IPv4: 4, IPv6: 6 };
/** More would tell an operator nothing new. */
export const MOST_REPORTED = 20;
const HIGHEST_PORT = 0xffff;

/** Whether the hold covers all traffic of this kind. A hold on answered flows covers the others too. */
export function coversAll(kind: Traffic, hold: Hold): boolean {
  const { traffic, family, protocol, address, ports, device } = hold;
  // All tunnels are UDP over IPv4.
  const conditions = [address, ports, device, ...(kind === 'tunnel' ? [] : [family, protocol])];
  return traffic.includes(kind) && !conditions.some(Boolean);
}

export function encodeHold(hold: Hold): FastHold {
  const { address, ports = [0, HIGHEST_PORT], device = 0, family, protocol } = hold;
  const addressOf = (bits = 0n): string =>
    readAddress(Buffer.from(bits.toString(16).padStart(32, '0'), 'hex'));
  return {
    address: addressOf(address?.bits),
    mask: addressOf(address?.mask),
    ifindex: device,
    lowestPort: ports[0],
    highestPort: ports[1],
    protocol: protocol ? PROTOCOL_NUMBERS[protocol] : 0,
    ipVersion: family ? IP_VERSIONS[family] : 0,
    traffic: hold.traffic.reduce((bits, each) => bits | TRAFFIC[each], 0),
    reason: REASONS[hold.reason],
    cause: printable(hold.cause),
  };
}

/** In the order of their indexes, which is the widest first. */
export function readHolds({ fast_settings, fast_holds }: Tables, most = Infinity): HoldReport[] {
  const length = Math.min(fast_settings.get(0)?.holdCount ?? 0, most);
  return Array.from({ length }, (_, index) => fast_holds.get(index)).flatMap((hold) =>
    hold ? reportOf(hold) : [],
  );
}

export function reportOf(hold: FastHold): HoldReport {
  const { traffic, ipVersion, protocol, lowestPort, highestPort } = hold;
  const isOrdinary = (traffic & TRAFFIC.answered) !== 0;
  const isOnlyTunnel = traffic === TRAFFIC.tunnel;
  const rarer = [
    ...(traffic & TRAFFIC.short ? ['short'] : []),
    ...(traffic & TRAFFIC.unanswered ? ['one-way or untracked'] : []),
  ];
  const kinds = [
    ...(isOrdinary ? [] : [rarer.join(', ')]),
    ...(ipVersion ? [`IPv${ipVersion}`] : []),
    ...(protocol ? [protocol === PROTOCOL_NUMBERS.TCP ? 'TCP' : 'UDP'] : []),
  ];
  const ports =
    lowestPort === highestPort ? `port ${lowestPort}` : `ports ${lowestPort}-${highestPort}`;
  const conditions = [
    ...(hold.mask === '::' ? [] : [`of ${prefixOf(hold)}`]),
    ...(highestPort - lowestPort === HIGHEST_PORT ? [] : [`on ${ports}`]),
    ...(hold.ifindex ? [`through device ${hold.ifindex}`] : []),
  ];
  const subject = isOnlyTunnel ? ["VXLAN's outer packets"] : [...kinds, 'flows'];
  const words = [...subject, ...conditions];
  return {
    reason: nameOf(Reason, hold.reason),
    cause: hold.cause,
    flows: words.join(' ') === 'flows' ? 'all flows' : words.join(' '),
    isOrdinary,
  };
}

function prefixOf({ address, mask }: FastHold): string {
  const ones = [...addressBytes(mask)].map((byte) => byte.toString(2).replaceAll('0', ''));
  const length = ones.join('').length;
  if (length === 128) return address;
  return `${address}/${familyOf(address) === 'IPv4' ? length - 96 : length}`;
}
