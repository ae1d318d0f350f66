// Most of a long chain is rules such as `ip saddr 192.0.2.1 drop`. They lead nowhere and never end
// the chain for a whole class of packets, so following a chain can pass over them.
import { inTurns } from '../../../turns.ts';
import { type Field, type Match, type Rule, UNKNOWN } from './model.ts';
import { SHORT_PROTOCOLS, tellingTests } from './short-flows.ts';
import { Values } from './values.ts';

/** What differs from one flow to the next. */
const OF_ONE_FLOW: readonly Field[] = [
  'saddr',
  'daddr',
  'sport',
  'dport',
  'mark',
  'deviceName',
  'device',
];
/** A shorter chain is its own outline. */
const LONG_CHAIN = 200;

const outlines = new WeakMap<readonly Rule[], readonly Rule[]>();

/** It is on the allow-list, and refers to no chain and to no set of nftables'. */
export function isSelfContained({ perPacket, verdictMap, matches, actions }: Rule): boolean {
  return (
    !perPacket &&
    !verdictMap &&
    !matches.some(({ values }) => 'name' in values) &&
    !actions.some(({ verdict }) => verdict && 'chain' in verdict)
  );
}

/** Adding or deleting such a rule cannot change which per-packet rules accepted packets reach. */
export function isInert(rule: Rule): boolean {
  const kind = verdictKindOf(rule);
  return isSelfContained(rule) && (!kind || (kind === 'drop' && rule.matches.some(isOfOneFlow)));
}

/**
 * Leaves out inert rules, and has one rule that may match anything for a run of like ones. Of the
 * tests that matter to short flows, the first of each protocol stands for all.
 */
export async function outlineOf(rules: readonly Rule[]): Promise<readonly Rule[]> {
  const known = rules.length < LONG_CHAIN ? rules : outlines.get(rules);
  if (known) return known;
  const outline: Rule[] = [];
  let runOf: string | false | undefined;
  const untold = new Set(SHORT_PROTOCOLS);
  await inTurns(rules, (rule) => {
    const kind = isSelfContained(rule) && rule.matches.some(isOfOneFlow) && verdictKindOf(rule);
    for (const protocol of kind || isInert(rule) ? untold : []) {
      if (tellingTests(rule, protocol).length === 0) continue;
      const field = protocol === 'TCP' ? 'tcpFlags' : 'flow';
      const test: Match = { keys: [{ field }], values: Values.UNREAD, negated: false };
      outline.push({ ...rule, matches: [test], actions: [] });
      untold.delete(protocol);
      runOf = undefined;
    }
    if (isInert(rule)) return;
    if (!kind) outline.push(rule);
    else if (kind !== runOf) outline.push({ ...rule, matches: [UNKNOWN] });
    runOf = kind;
  });
  outlines.set(rules, outline);
  return outline;
}

function isOfOneFlow({ keys }: Match): boolean {
  return keys.every(({ field }) => OF_ONE_FLOW.includes(field));
}

function verdictKindOf({ actions }: Rule): string | undefined {
  return actions.find(({ verdict }) => verdict)?.verdict?.kind;
}
