// Where a firewall refuses packets. Nothing here has effects, or asks what a rule matches.
import { someInTurns } from '../../../turns.ts';
import { isKubeProxyChain } from '../kube-proxy-chains.ts';
import {
  type BaseChain,
  CT_STATE,
  type Match,
  reachableRules,
  type Rule,
  type Table,
  verdictsOf,
} from './model.ts';

/** Whether its policy, or a rule of the host's that it can reach, drops or rejects. */
export async function canDrop(table: Table, base: BaseChain): Promise<boolean> {
  return (
    base.dropsByPolicy || someInTurns(reachableRules(table, base), (rule) => drops(rule, table))
  );
}

export function dropsInvalid(table: Table): boolean {
  // A test of state is "some of these bits are set".
  const isForInvalid = ({ keys: [key], negated }: Match): boolean =>
    key?.field === 'ctState' && ((key.mask ?? 0n) & CT_STATE.invalid) !== 0n && negated;
  const rules = table.bases.flatMap((base) => [...reachableRules(table, base)]);
  return rules.some((rule) => drops(rule, table) && rule.matches.some(isForInvalid));
}

function drops(rule: Rule, table: Table): boolean {
  // `KUBE-FIREWALL` only guards the loopback range.
  if (rule.chain === 'KUBE-FIREWALL' || isKubeProxyChain('filter', rule.chain)) return false;
  return verdictsOf(rule, table).some(({ kind }) => kind === 'drop');
}

/** The number of the rule, or one past the last, that drops whatever no earlier rule has let through. */
export function defaultDropAt(table: Table, base: BaseChain): number | undefined {
  const last = lastWord(table, base.name);
  if (last) return last.drops ? last.number : undefined;
  return base.dropsByPolicy ? (table.chains.get(base.name)?.length ?? 0) + 1 : undefined;
}

/** The first rule with no condition that decides a packet's fate. */
function lastWord(table: Table, chain: string): { number: number; drops: boolean } | undefined {
  for (const rule of table.chains.get(chain) ?? []) {
    const [verdict] = rule.matches.length > 0 || rule.verdictMap ? [] : verdictsOf(rule, table);
    if (!verdict) continue;
    if (verdict.kind === 'return') return undefined;
    const { drops } =
      'chain' in verdict
        ? (lastWord(table, verdict.chain) ?? {})
        : { drops: verdict.kind === 'drop' };
    if (drops !== undefined) return { number: rule.number, drops };
    if (verdict.kind === 'goto') return undefined;
  }
  return undefined;
}
