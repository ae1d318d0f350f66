// A short flow's lease comes from a packet that is less like those that follow: a TCP connection's
// from its handshake, and a UDP answer's from an answer to another port. So more tests matter to it.
import { PROTOCOL_NUMBERS } from '../../../net/address.ts';
import {
  CT_STATUS,
  type Field,
  type Key,
  type Match,
  type Rule,
  type Table,
  valuesOf,
} from './model.ts';
import { truthOf } from './truth.ts';
import { Values } from './values.ts';

export const SHORT_PROTOCOLS = ['TCP', 'UDP'] as const;
export type ShortProtocol = (typeof SHORT_PROTOCOLS)[number];

const [FIN, SYN, RST, ACK] = [0x01n, 0x02n, 0x04n, 0x10n];
const withPshAndEcn = (flags: bigint): bigint[] =>
  [0n, 0x08n].flatMap((psh) => [0n, 0x40n, 0x80n, 0xc0n].map((ecn) => flags | psh | ecn));
/** A young connection's last ACK crosses the stack as a reset. */
const AFTER_HANDSHAKE = [ACK, FIN | ACK, RST].flatMap(withPshAndEcn);
/** The flags of the segments that skip the stack, and of their samples. */
export const SKIPPING_FLAGS = {
  busy: withPshAndEcn(ACK),
  young: [...withPshAndEcn(SYN | ACK), ...AFTER_HANDSHAKE],
};

/** The bits that can differ from the sample's. */
const DIFFERING: Readonly<Record<ShortProtocol, Partial<Record<Field, bigint>>>> = {
  TCP: { tcpFlags: FIN | SYN | RST | ACK, ctStatus: CT_STATUS.assured },
  UDP: { dport: -1n, flow: -1n },
};

/** The rule's tests that may tell such a flow's packets from their sample. */
export function tellingTests(rule: Rule, protocol: ShortProtocol): Match[] {
  const { matches, verdictMap } = rule;
  const tells = ({ keys, values }: Match): boolean =>
    keys.some((key) => differs(key, protocol) || (protocol === 'UDP' && mayHoldPorts(key, values)));
  const found = [...matches, verdictMap ?? []].flat().filter(tells);
  if (found.length === 0) return found;
  const packets = { protocol: [BigInt(PROTOCOL_NUMBERS[protocol])] };
  const isOfOtherProtocol = (match: Match): boolean =>
    match.values instanceof Values && truthOf(match, match.values, packets) === 'no';
  return matches.some(isOfOtherProtocol) ? [] : found;
}

/** As a clamp of the MSS does. Every SYN-ACK meets such a rule, and it says nothing of the rest. */
export function onlyAdjustsSyns({ actions, verdictMap, perPacket }: Rule, table: Table): boolean {
  const isOfSyns = (match: Match): boolean =>
    truthOf(match, valuesOf(match, table), { tcpFlags: AFTER_HANDSHAKE }) === 'no';
  return (
    !verdictMap &&
    actions.every(({ isPerPacket, verdict }) => isPerPacket && !verdict) &&
    perPacket?.guards.some(isOfSyns) === true
  );
}

function differs({ field, shift = 0n, mask = -1n }: Key, protocol: ShortProtocol): boolean {
  return (((DIFFERING[protocol][field] ?? 0n) >> shift) & mask) !== 0n;
}

/** An ipset's type is not in the rule, so what it takes from the destination may be the port. */
function mayHoldPorts({ field }: Key, values: Match['values']): boolean {
  return field === 'daddr' && !(values instanceof Values) && values.kind === 'ipset';
}
