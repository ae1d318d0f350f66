// Gathers what a table's base chains can reach. kube-proxy's chains, which may hold 100,000 rules,
// are never read.
import { isTurnOver, nextTurn } from '../../../turns.ts';
import { isKubeProxyChain } from '../kube-proxy-chains.ts';
import { matchesOf, type Rule, type SetReference, type Table, verdictsOf } from './model.ts';
import { outlineOf } from './outline.ts';
import { Values } from './values.ts';

export interface TableSource extends Pick<Table, 'place' | 'families' | 'bases'> {
  /** Its name in iptables, if it is one of those. */
  readonly iptablesName: string | undefined;
  /** All of them, whether or not a packet can reach them. */
  chainNames(): Promise<string[]>;
  rules(chain: string): Promise<readonly Rule[]>;
  set(reference: SetReference): Promise<Values>;
}

export async function link(source: TableSource): Promise<Table> {
  const { place, families, bases, iptablesName = '' } = source;
  const chains = new Map<string, readonly Rule[]>();
  const outlines = new Map<string, readonly Rule[]>();
  const sets = new Map<SetReference, Values>();
  const reached = new Set(bases.map(({ name }) => name));
  for (const name of reached) {
    const rules = isLeftUnread(iptablesName, name) ? [] : await source.rules(name);
    chains.set(name, rules);
    const outline = await outlineOf(rules);
    outlines.set(name, outline);
    for (const rule of outline) {
      if (isTurnOver()) await nextTurn();
      for (const { values } of matchesOf(rule))
        if (!(values instanceof Values) && values.kind === 'nftables')
          sets.set(values, await source.set(values));
      for (const verdict of verdictsOf(rule, { sets }))
        if ('chain' in verdict) reached.add(verdict.chain);
    }
  }
  return { place, families, bases, chains, outlines, sets };
}

export function isLeftUnread(table: string, chain: string): boolean {
  return chain !== 'KUBE-FORWARD' && isKubeProxyChain(table, chain);
}
