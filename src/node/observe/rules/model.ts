// One form for the rules of nftables and of both iptables back ends. It keeps what says which
// packets a rule concerns, and whether it treats all of a flow's packets alike.
import type { Family } from '../../../net/address.ts';
import { type Range, Values, type Verdict } from './values.ts';

/** A rule holds a device's name in this many bytes, padded with zeros. */
export const IFNAMSIZ = 16;

export type Field =
  | 'family'
  | 'etherType'
  | 'protocol'
  | 'saddr'
  | 'sport'
  | 'daddr'
  | 'dport'
  /** The route type of `daddr`, such as RTN_LOCAL. */
  | 'daddrType'
  | 'mark'
  | 'ctState'
  | 'ctStatus'
  | 'originalSaddr'
  | 'originalDaddr'
  | 'originalDport'
  /** The input or the output device, by index or by name. */
  | 'device'
  | 'deviceName'
  | 'tcpFlags'
  /** IPv4's flags and fragment offset. */
  | 'fragment'
  | 'hasExtensionHeader'
  /** Not decoded, and may depend on the client's port, or on what else sets one flow apart. */
  | 'flow'
  | 'unknown';

export const FAMILY_NUMBERS: Readonly<Record<Family, bigint>> = { IPv4: 2n, IPv6: 10n };
export const ETHER_TYPES: Readonly<Record<Family, bigint>> = { IPv4: 0x0800n, IPv6: 0x86ddn };
export const CT_STATE = { invalid: 1n, established: 2n, new: 8n, untracked: 64n };
export const CT_STATUS = { assured: 4n, confirmed: 8n, snat: 0x10n, dnat: 0x20n };
export const ROUTE_TYPE = { local: 2n };

/** Stands for `(field >> shift) & mask`. */
export interface Key {
  readonly field: Field;
  readonly shift?: bigint;
  readonly mask?: bigint;
  /** Missing only if the value is known to be the same for all packets of a flow. */
  readonly varies?: Variation;
}

export interface Variation {
  /** As the rule's author would know it: `limit`, `meta length`. */
  readonly name: string;
  /** Which bits of the field can differ, if not all. */
  readonly bits?: bigint;
  /** Each packet that is tested changes the answer for later ones. */
  readonly isStateful?: boolean;
}

/** Where one key lies in the bytes of an nftables element. */
export interface Slice {
  readonly offset: number;
  readonly length: number;
  readonly hostOrder: boolean;
}

export type SetReference =
  | {
      readonly kind: 'nftables';
      readonly name: string;
      readonly slices: readonly Slice[];
      readonly isVerdictMap: boolean;
    }
  | { readonly kind: 'ipset'; readonly index: number };

export interface Match {
  readonly keys: readonly Key[];
  readonly values: Values | SetReference;
  readonly negated: boolean;
}

export interface Action {
  /** As the rule's author would know it: `DNAT`, `notrack`. */
  readonly name: string;
  /** It must run for every packet, or has an effect that the fast path does not repeat. */
  readonly isPerPacket?: boolean;
  readonly verdict?: Verdict;
}

/** What keeps a rule off the fast path's allow-list. */
export interface PerPacket {
  readonly name: string;
  /** It concerns only the packets that pass these. */
  readonly guards: readonly Match[];
  /** Some of those may still miss the rule's verdict. */
  readonly isConditional: boolean;
}

export interface Rule {
  readonly chain: string;
  /** From 1. */
  readonly number: number;
  readonly comment?: string;
  readonly matches: readonly Match[];
  readonly actions: readonly Action[];
  readonly verdictMap?: Match;
  readonly perPacket?: PerPacket;
}

export type Hook =
  'ingress' | 'prerouting' | 'input' | 'forward' | 'output' | 'postrouting' | 'egress';

export interface BaseChain {
  readonly name: string;
  readonly hook: Hook;
  readonly priority: number;
  readonly type: 'filter' | 'nat' | 'bridge';
  readonly dropsByPolicy: boolean;
  /** Those that an ingress or egress chain is attached to. */
  readonly devices?: Match;
}

export interface Table {
  /** Such as `nftables inet firewalld` or `ip6tables-legacy raw`. */
  readonly place: string;
  readonly families: readonly Family[];
  readonly bases: readonly BaseChain[];
  /** Those that a packet can reach. */
  readonly chains: ReadonlyMap<string, readonly Rule[]>;
  /** The same without the rules that following a chain can pass over: see outline.ts. */
  readonly outlines: ReadonlyMap<string, readonly Rule[]>;
  /** Of a named set that is no verdict map, only whether it is stateful. */
  readonly sets: ReadonlyMap<SetReference, Values>;
}

export const ACCEPT: Action = { name: 'accept', verdict: { kind: 'accept' } };
export const DROP: Action = { name: 'drop', verdict: { kind: 'drop' } };
export const RETURN: Action = { name: 'return', verdict: { kind: 'return' } };

export function transfer(kind: 'jump' | 'goto', chain: string): Action {
  return { name: `${kind} ${chain}`, verdict: { kind, chain } };
}

export function within(key: Key, ranges: readonly Range[], negated = false): Match {
  return { keys: [key], values: new Values(ranges.map((range) => ({ ranges: [range] }))), negated };
}

export function equals(key: Key, value: bigint, negated = false): Match {
  return within(key, [[value, value]], negated);
}

export const UNKNOWN: Match = {
  keys: [{ field: 'unknown' }],
  values: Values.UNREAD,
  negated: false,
};

export const UNKNOWN_OF_FLOW: Match = { ...UNKNOWN, keys: [{ field: 'flow' }] };

/** PSH, ECE and CWR. The other flags vary only in a short flow: see short-flows.ts. */
export const TCP_FLAGS: Key = { field: 'tcpFlags', varies: { name: 'tcp flags', bits: 0xc8n } };

/** A test that is not known to give one answer for a whole flow. */
export function varying(name: string, isStateful: boolean): Match {
  return { ...UNKNOWN, keys: [{ field: 'unknown', varies: { name, isStateful } }] };
}

export function valuesOf({ values }: Match, { sets }: Pick<Table, 'sets'>): Values {
  return values instanceof Values ? values : (sets.get(values) ?? Values.UNREAD);
}

export function matchesOf({ matches, verdictMap }: Rule): readonly Match[] {
  return verdictMap ? [...matches, verdictMap] : matches;
}

/** Every verdict that the rule can give. */
export function verdictsOf(rule: Rule, table: Pick<Table, 'sets'>): Verdict[] {
  const mapped = rule.verdictMap ? valuesOf(rule.verdictMap, table).elements : [];
  return [...rule.actions, ...mapped].flatMap(({ verdict }) => verdict ?? []);
}

export function* reachableRules(table: Table, base: BaseChain): Generator<Rule> {
  const reached = new Set([base.name]);
  for (const chain of reached) {
    for (const rule of table.chains.get(chain) ?? []) {
      yield rule;
      for (const verdict of verdictsOf(rule, table))
        if ('chain' in verdict) reached.add(verdict.chain);
    }
  }
}

export function numberOf(bytes: Buffer, hostOrder = false): bigint {
  // Both of the architectures that Holdfast runs on are little-endian.
  return BigInt(`0x0${(hostOrder ? Buffer.from(bytes).reverse() : bytes).toString('hex')}`);
}
