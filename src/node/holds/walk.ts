// The allow-list's walk: which rules could treat two packets of one flow differently, or must see
// them all. It follows a base chain up to the first rule that surely ends it. Nothing here has effects.
import { isTurnOver, nextTurn } from '../../turns.ts';
import {
  type BaseChain,
  type Match,
  type PerPacket,
  type Rule,
  type Table,
  valuesOf,
} from '../observe/rules/model.ts';
import { onlyAdjustsSyns, type ShortProtocol, tellingTests } from '../observe/rules/short-flows.ts';
import { type Packets, truthOf } from '../observe/rules/truth.ts';
import { Values, type Verdict } from '../observe/rules/values.ts';

/** A chain with more is summed up by one finding with no conditions. */
const MOST_FINDINGS = 1024;

export interface Finding {
  readonly rule: Rule;
  /** What in the rule is not on the allow-list, such as `limit`. */
  readonly name: string;
  /** What a packet must match to get there: in the rule itself, and in the jumps that lead to it. */
  readonly guards: readonly Match[];
}

/** Where a packet may go from some point in a chain, unless it is dropped. */
interface Fate {
  readonly mayBeAccepted: boolean;
  readonly mayReturn: boolean;
}

interface Summary extends Fate {
  readonly findings: readonly (Finding & Fate)[];
}

/** A rule, or one element of its verdict map. */
interface Branch {
  readonly rule: Rule;
  readonly guards: readonly Match[];
  readonly isCertain: boolean;
  readonly verdict: Verdict | undefined;
  readonly perPacket: PerPacket | undefined;
}

const DROPPED: Summary = { findings: [], mayBeAccepted: false, mayReturn: false };
const ACCEPTED: Summary = { ...DROPPED, mayBeAccepted: true };
const RETURNED: Summary = { ...DROPPED, mayReturn: true };

/**
 * A rule that only doomed packets reach is left out, such as a rate-limited log before a drop: a
 * flow that is dropped never gets a lease.
 */
export async function findPerPacketRules(
  table: Table,
  base: BaseChain,
  packets: Packets,
  short?: ShortProtocol,
): Promise<Finding[]> {
  const summaries = new Map<string, Summary>();

  const summaryOf = async (chain: string): Promise<Summary> => {
    let summary = summaries.get(chain);
    if (summary) return summary;
    // Chains that were read at different moments may seem to form a loop.
    summaries.set(chain, RETURNED);
    summaries.set(chain, (summary = await summarise(await reachableBranches(chain))));
    return summary;
  };

  const targetOf = ({ verdict }: Branch): Summary | Promise<Summary> => {
    if (!verdict || verdict.kind === 'return') return RETURNED;
    if ('chain' in verdict) return summaryOf(verdict.chain);
    return verdict.kind === 'accept' ? ACCEPTED : DROPPED;
  };

  const reachableBranches = async (chain: string): Promise<[Branch, Summary][]> => {
    const reached: [Branch, Summary][] = [];
    for (const rule of table.outlines.get(chain) ?? []) {
      if (isTurnOver()) await nextTurn();
      for (const branch of branchesOf(rule, table, packets, short)) {
        const target = await targetOf(branch);
        reached.push([branch, target]);
        if (branch.isCertain && !(target.mayReturn && comesBack(branch))) return reached;
      }
    }
    return reached;
  };

  return (await summaryOf(base.name)).findings.filter(
    ({ mayBeAccepted, mayReturn }) => mayBeAccepted || (mayReturn && !base.dropsByPolicy),
  );
}

/** Works from the last branch to the first, since a packet's fate depends on what follows. */
async function summarise(branches: [Branch, Summary][]): Promise<Summary> {
  const findings: (Finding & Fate)[] = [];
  let rest: Fate = RETURNED;
  for (const [branch, target] of branches.reverse()) {
    if (isTurnOver()) await nextTurn();
    const { rule, guards, perPacket } = branch;
    const after = comesBack(branch) ? rest : RETURNED;
    const taken = then(target, after);
    for (const inner of findings.length > MOST_FINDINGS ? [] : target.findings) {
      const fate = then(inner, after);
      if (survives(fate))
        findings.push({ ...inner, ...fate, guards: [...guards, ...inner.guards] });
    }
    if (perPacket && findings.length <= MOST_FINDINGS) {
      const fate = perPacket.isConditional ? either(taken, rest) : taken;
      const { name } = perPacket;
      if (survives(fate)) findings.push({ rule, name, guards: perPacket.guards, ...fate });
    }
    rest = branch.isCertain ? taken : either(taken, rest);
  }
  const [first] = findings.reverse();
  const isTooMany = first && findings.length > MOST_FINDINGS;
  return {
    ...either(rest, DROPPED),
    findings: isTooMany ? [{ ...first, guards: [], ...either(ACCEPTED, RETURNED) }] : findings,
  };
}

/** Whether a packet that returns from the branch's target goes on to the next rule. */
function comesBack({ verdict }: Branch): boolean {
  return verdict?.kind !== 'goto' && verdict?.kind !== 'return';
}

function survives({ mayBeAccepted, mayReturn }: Fate): boolean {
  return mayBeAccepted || mayReturn;
}

function then(first: Fate, afterReturn: Fate): Fate {
  return {
    mayBeAccepted: first.mayBeAccepted || (first.mayReturn && afterReturn.mayBeAccepted),
    mayReturn: first.mayReturn && afterReturn.mayReturn,
  };
}

function either(a: Fate, b: Fate): Fate {
  return {
    mayBeAccepted: a.mayBeAccepted || b.mayBeAccepted,
    mayReturn: a.mayReturn || b.mayReturn,
  };
}

/** Leaves out what the packets cannot match. */
function branchesOf(rule: Rule, table: Table, packets: Packets, short?: ShortProtocol): Branch[] {
  const truth = (match: Match): string => truthOf(match, valuesOf(match, table), packets);
  const { matches: guards, verdictMap } = rule;
  if (short === 'TCP' && onlyAdjustsSyns(rule, table)) return [];
  let perPacket = perPacketOf(rule, table);
  if (
    short &&
    tellingTests(rule, short).some((each) => each === verdictMap || truth(each) === 'maybe')
  ) {
    const name = short === 'TCP' ? 'a test of TCP flags' : 'a test of ports';
    perPacket = { name, guards, ...perPacket, isConditional: true };
  }
  if (perPacket?.guards.some((match) => truth(match) === 'no')) perPacket = undefined;
  const truths = guards.map(truth);
  const isCertain = truths.every((each) => each === 'yes');
  const own = { rule, guards, perPacket, isCertain, verdict: undefined };
  if (truths.includes('no')) return perPacket ? [{ ...own, isCertain: false }] : [];
  if (!verdictMap) return [{ ...own, verdict: rule.actions.find((each) => each.verdict)?.verdict }];

  const map = valuesOf(verdictMap, table);
  if (!map.isRead) return [{ ...own, isCertain: false, verdict: { kind: 'accept' } }];
  const elements = map.elements.flatMap((element): Branch | [] => {
    const match = { ...verdictMap, values: new Values([element]) };
    const result = truth(match);
    if (result === 'no') return [];
    // The catch-all element matches only what no other does.
    const isSure = isCertain && result === 'yes' && element.ranges.some(Boolean);
    const { verdict } = element;
    return { rule, guards: [...guards, match], perPacket: undefined, isCertain: isSure, verdict };
  });
  return [own, ...elements];
}

/** A rule does not say whether the set that it looks into counts or limits packets. */
export function perPacketOf(rule: Rule, table: Table): PerPacket | undefined {
  const { matches, verdictMap, perPacket } = rule;
  let at = matches.findIndex((match) => valuesOf(match, table) === Values.STATEFUL);
  if (at < 0 && verdictMap) {
    const map = valuesOf(verdictMap, table);
    if (!map.isRead) at = matches.length;
  }
  if (at < 0) return perPacket;
  const guards = matches.slice(0, Math.min(at, perPacket?.guards.length ?? at));
  return { name: perPacket?.name ?? 'a stateful or very large set', guards, isConditional: true };
}
