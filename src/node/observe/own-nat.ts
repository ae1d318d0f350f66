// Where the node's own NAT rules come ahead of a Service. It knows nothing of the Services.
//
// Under kube-proxy an iptables rule comes ahead if it was inserted, and not if it was appended, which
// no reading can tell. So the rules that come ahead here are those that say where they apply.
import type { Destinations } from '../../datapath/netfilter/fields.ts';
import { PRIORITIES } from '../../datapath/netfilter/ruleset.ts';
import { FAMILIES, type Family } from '../../net/address.ts';
import { inTurns, isTurnOver, nextTurn } from '../../turns.ts';
import {
  type BaseChain,
  FAMILY_NUMBERS,
  type Field,
  type Rule,
  type Table,
} from './rules/model.ts';
import { valuesOf, verdictsOf } from './rules/model.ts';
import type { Range } from './rules/values.ts';

const DSTNAT = -100;
const TRANSLATIONS = new Set(['DNAT', 'REDIRECT', 'NETMAP', 'nat', 'redir']);
/** These publish containers' ports, and go behind kube-proxy on purpose. */
const BEHIND_KUBE_PROXY = new Set([
  'CNI-HOSTPORT-DNAT',
  'DOCKER',
  'nftables ip cni_hostport',
  'nftables ip6 cni_hostport',
]);
const LAST_ADDRESS = { IPv4: 2n ** 32n - 1n, IPv6: 2n ** 128n - 1n };
const LAST_PORT = 0xffff;

/** What a rule, or else the nearest jump on the way to it, asks of a packet. */
interface Named {
  readonly addresses: readonly Range[] | undefined;
  readonly ports: readonly Range[] | undefined;
}

/** A rule that names only ports is taken to mean NodePorts, which have the unspecified address. */
export async function namedByOwnNat(tables: readonly Table[]): Promise<Destinations[]> {
  const destinations: Destinations[][] = [];
  for (const family of FAMILIES) {
    const named: Named[] = [];
    for (const table of tables) {
      if (!table.families.includes(family) || BEHIND_KUBE_PROXY.has(table.place)) continue;
      for (const base of table.bases.filter(followsTags))
        await findNamed(table, base, family, named);
    }
    const addresses = await merged(
      named.flatMap((each) => each.addresses ?? []),
      1n,
      LAST_ADDRESS[family],
    );
    const ports = await merged(
      named.flatMap((each) => (each.addresses ? [] : (each.ports ?? []))),
      0n,
      BigInt(LAST_PORT),
    );
    destinations.push([
      ...addresses.map((range): Destinations => ({
        family,
        addresses: range,
        ports: [0, LAST_PORT],
      })),
      ...ports.map(([first, last]): Destinations => ({
        family,
        addresses: [0n, 0n],
        ports: [Number(first), Number(last)],
      })),
    ]);
  }
  return destinations.flat();
}

/** An earlier chain comes ahead by itself, and a later one comes after kube-proxy too. */
function followsTags({ type, hook, priority }: BaseChain): boolean {
  const isDnat = type === 'nat' && (hook === 'prerouting' || hook === 'output');
  return isDnat && priority >= PRIORITIES.early && priority <= DSTNAT;
}

async function findNamed(
  table: Table,
  base: BaseChain,
  family: Family,
  found: Named[],
): Promise<void> {
  const anywhere: Range[] = [[0n, LAST_ADDRESS[family]]];
  const visited = new Set<string>();
  const visit = async (chain: string, outer: Named): Promise<void> => {
    const way = `${chain} ${outer.addresses?.join() ?? ''} ${outer.ports?.join() ?? ''}`;
    if (visited.has(way) || BEHIND_KUBE_PROXY.has(chain)) return;
    visited.add(way);
    for (const rule of table.chains.get(chain) ?? []) {
      if (isTurnOver()) await nextTurn();
      const number = FAMILY_NUMBERS[family];
      if (rangesOf(table, rule, 'family')?.every(([low, high]) => number < low || high < number))
        continue;
      const named = {
        addresses: rangesOf(table, rule, 'daddr', anywhere) ?? outer.addresses,
        ports: rangesOf(table, rule, 'dport') ?? outer.ports,
      };
      // A chain that is ahead of dstnat comes ahead of kube-proxy whatever it names.
      if (rule.actions.some(({ name }) => TRANSLATIONS.has(name)))
        found.push(
          base.priority < DSTNAT && !named.addresses ? { ...named, addresses: anywhere } : named,
        );
      for (const verdict of verdictsOf(rule, table))
        if ('chain' in verdict) await visit(verdict.chain, named);
    }
  };
  await visit(base.name, { addresses: undefined, ports: undefined });
}

/** The values that the rule asks for, if any. `ifUnread` stands for those of a set that was not read. */
function rangesOf(table: Table, rule: Rule, field: Field, ifUnread?: Range[]): Range[] | undefined {
  for (const match of rule.matches) {
    const column = match.keys.findIndex((key) => key.field === field);
    const key = match.keys[column];
    if (!key || match.negated) continue;
    const values = valuesOf(match, table);
    if (!values.isRead) return ifUnread;
    const { shift = 0n, mask } = key;
    // Under the mask of a prefix, the bits below it may be anything.
    const free = ((mask ? mask & -mask : 1n) << shift) - 1n;
    return values.elements.flatMap(({ ranges: { [column]: range } }): Range[] =>
      range ? [[range[0] << shift, (range[1] << shift) | free]] : [],
    );
  }
  return undefined;
}

/** In order, within the bounds, and with no overlap. */
async function merged(ranges: readonly Range[], lowest: bigint, highest: bigint): Promise<Range[]> {
  const result: [bigint, bigint][] = [];
  // A sort cannot be interrupted, so it gets a turn of its own.
  await nextTurn();
  await inTurns(
    ranges.toSorted((a, b) => (a[0] < b[0] ? -1 : 1)),
    ([low, high]) => {
      const last = result.at(-1);
      if (high < lowest || high > highest) return;
      if (!last || low > last[1]) result.push([low < lowest ? lowest : low, high]);
      else if (high > last[1]) last[1] = high;
    },
  );
  return result;
}
