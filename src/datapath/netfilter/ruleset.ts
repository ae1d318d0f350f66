// The rules of netfilter NAT's nftables table.
//
// BPF tags a connection's first packet with its backend, and the rules apply the tag. A packet to a
// frontend that has no tag of that frontend's is given to the fallback.
import { FAMILIES, PROTOCOL_NUMBERS } from '../../net/address.ts';
import { TagBits } from '../maps/layout.gen.ts';
import * as nft from '../netlink/nft-expressions.ts';
import { type ChainSpec, HOOKS } from '../netlink/nft-messages.ts';
import {
  BLOCK_MASK,
  fallbackChains,
  type FallbackOptions,
  findList,
  type DnatHook,
  servesLocalhost,
} from './fallback.ts';
import {
  change,
  dnat,
  forEachAddress,
  forEachFrontend,
  has,
  isFamily,
  isOutsideSourceRanges,
  isProtocol,
  isToLocalhost,
  lacks,
  loadDestination,
  loadPort,
  loadSource,
  loopback,
  setPriority,
  wordsOf,
  type Rule,
} from './matches.ts';
import { SETS } from './sets.ts';

export const TABLE_NAME = 'holdfast';

/** The table is written twice: see copies.ts. */
export type Copy = 'owned' | 'plain';

/**
 * The kernel runs a hook's NAT chains in order until one translates. iptables' are at -100 and 100.
 * Tags come first, as kube-proxy's rule does there: hostPorts and the AWS CNI depend on that. What
 * the node's own NAT rules name comes after those. So does the fallback, which must never stand in
 * the way of a kube-proxy that has returned.
 *
 * The plain copy may be an old one from a saved ruleset. It has no say, because it acts only on a
 * tag: early, the owned copy has claimed that tag, and late, it has applied it or taken it off.
 */
export const PRIORITIES = {
  claim: -102,
  early: -101,
  late: { owned: -98, plain: -97 },
  masquerade: { owned: 98, plain: 99 },
};

// Between these chains, the bits of a tag's band carry notes.
const CLAIMED = 0b1110;
/** The connection had no mark before the node's own NAT rules saw it. */
const WAS_UNMARKED = 0b0001;

const CONNTRACK_STATUS = { SNAT: 1 << 4, DNAT: 1 << 5 };

export interface RulesetOptions extends FallbackOptions {
  readonly masqueradeBit: number;
}

const isTagged = has('priority', TagBits.PREFIX_MASK, TagBits.PREFIX);
const isForFallback = has('priority', ~TagBits.BAND_MASK, TagBits.FALLBACK);
const untag = [...isTagged, ...setPriority(0)];

export function chainsOf(options: RulesetOptions, copy: Copy): ChainSpec[] {
  const mark = 2 ** options.masqueradeBit;
  const claim = [...isTagged, ...change('priority', ~TagBits.BAND_MASK, CLAIMED)];
  const leaveIfClaimed = [...hasNote(CLAIMED), nft.accept()];
  const chainsAt = (hook: DnatHook): ChainSpec[] => [
    { name: `${hook}-apply-or-yield`, rules: applyOrYieldRules(hook, options) },
    { name: `${hook}-apply`, rules: applyRules(hook, mark) },
    { name: `${hook}-tagged`, rules: taggedRules(hook, options) },
    ...(copy === 'owned' ? [natChain(`${hook}-claim`, hook, PRIORITIES.claim, [claim])] : []),
    natChain(hook, hook, PRIORITIES.early, [
      ...(copy === 'plain' ? [leaveIfClaimed] : []),
      [...isTagged, nft.jump(`${hook}-tagged`)],
      ...findList(hook, options, [...setPriority(TagBits.FALLBACK), nft.goTo('defer')]),
    ]),
    natChain(`${hook}-late`, hook, PRIORITIES.late[copy], lateRules(hook, options)),
  ];
  return [
    { name: 'mark-masquerade', rules: [markIfTold(mark)] },
    { name: 'translate', rules: translateRules() },
    { name: 'defer', rules: deferRules() },
    { name: 'unmark', rules: unmarkRules() },
    ...fallbackChains(options),
    ...chainsAt('prerouting'),
    ...chainsAt('output'),
    natChain('postrouting', 'postrouting', PRIORITIES.masquerade[copy], masqueradeRules(mark)),
    ...(options.localhostNodePorts ? [localhostGuard()] : []),
  ];
}

function natChain(
  name: string,
  hook: keyof typeof HOOKS,
  priority: number,
  rules: Rule[],
): ChainSpec {
  return { name, base: { type: 'nat', hook: HOOKS[hook], priority }, rules };
}

/** In a chain of their own, since most new connections are no Service's. */
function taggedRules(hook: DnatHook, options: RulesetOptions): Rule[] {
  const rejectUnknownPort = FAMILIES.map((family) => [
    ...has('priority', ~TagBits.BAND_MASK, TagBits.REJECT),
    ...isFamily(family),
    loadDestination(family),
    nft.isIn(SETS[family].clusterIPs.name),
    nft.rejectPortUnreachable(),
  ]);
  return [
    [...isForFallback, nft.accept()],
    ...ifTagIsOfFrontend(hook, options, `${hook}-apply-or-yield`),
    ...(hook === 'prerouting' ? rejectUnknownPort : []),
    setPriority(0),
  ];
}

function lateRules(hook: DnatHook, options: RulesetOptions): Rule[] {
  const isMarked = [nft.loadConntrack('mark'), nft.compare('!=', 0)];
  return [
    [...lacks('priority', TagBits.PREFIX_MASK, TagBits.PREFIX), nft.accept()],
    [...hasNote(WAS_UNMARKED), ...isMarked, nft.jump('unmark')],
    ...ifTagIsOfFrontend(hook, options, `${hook}-apply`),
    ...findList(hook, options, [nft.goTo(`${hook}-pick`)]),
    untag,
  ];
}

/**
 * A tag can be on a packet that it was not meant for: another program may have changed the
 * destination, a socket may send to several, and a tunnel's outer packet inherits the inner one's.
 */
function ifTagIsOfFrontend(hook: DnatHook, options: RulesetOptions, chain: string): Rule[] {
  return forEachFrontend(servesLocalhost(hook, options), (family) => {
    const word = wordsOf(family) + 2;
    return [
      nft.loadMeta('priority', word),
      nft.bitwise(BLOCK_MASK, 0, word),
      nft.isIn(SETS[family].frontends.name),
      nft.jump(chain),
    ];
  });
}

function applyOrYieldRules(hook: DnatHook, options: RulesetOptions): Rule[] {
  const yieldToNode = forEachAddress(servesLocalhost(hook, options), (family) => [
    loadPort(wordsOf(family)),
    nft.isIn(SETS[family].yielded.name),
    nft.goTo('defer'),
  ]);
  return [...yieldToNode, [nft.goTo(`${hook}-apply`)]];
}

/** Returns if the tag names nothing, as a socket's does once its backend has gone. */
function applyRules(hook: DnatHook, mark: number): Rule[] {
  // connect() could only presume the source address.
  const checkSource = FAMILIES.map((family) => [...isOutsideSourceRanges(family), nft.drop()]);
  return [
    ...(hook === 'output' ? checkSource : []),
    [...change('priority', ~TagBits.BAND_MASK), nft.jump('mark-masquerade')],
    [nft.jump('translate')],
    change('mark', ~mark),
  ];
}

/** The node's firewall sees kube-proxy's mark. */
function markIfTold(mark: number): Rule {
  return [
    ...has('priority', TagBits.MASQUERADE),
    ...change('mark', ~mark, mark),
    ...change('priority', ~TagBits.MASQUERADE),
  ];
}

/** The kernel needs no rule for each protocol, but `nft -f` would refuse a saved copy without. */
function translateRules(): Rule[] {
  return Object.values(PROTOCOL_NUMBERS).flatMap((protocol) =>
    FAMILIES.map((family) => [
      ...isFamily(family),
      ...isProtocol(protocol),
      nft.loadMeta('priority'),
      nft.mapThrough(SETS[family].backends.name),
      dnat(family),
    ]),
  );
}

function deferRules(): Rule[] {
  const isUnmarked = [nft.loadConntrack('mark'), nft.compare('==', 0)];
  return [
    change('priority', ~WAS_UNMARKED),
    [...isUnmarked, ...change('priority', ~WAS_UNMARKED, WAS_UNMARKED)],
    [nft.accept()],
  ];
}

/**
 * Under kube-proxy a Service's packet never reaches the NAT rules behind it. Those of the AWS CNI
 * mark whatever does, and route it out of a device that the VPC will not take it from.
 */
function unmarkRules(): Rule[] {
  // nft would print a test of the top bit as a prefix.
  const clearBits = Array.from({ length: 31 }, (_, bit) => [
    nft.loadConntrack('mark'),
    nft.bitwise(2 ** bit),
    nft.compare('!=', 0),
    ...change('mark', ~(2 ** bit)),
  ]);
  return [...clearBits, [nft.loadConstant(0), nft.storeConntrack('mark')]];
}

function masqueradeRules(mark: number): Rule[] {
  // Otherwise a pod that the fallback sent to itself would answer itself directly.
  const hairpins = FAMILIES.map((family) => [
    ...hasStatus(CONNTRACK_STATUS.DNAT),
    ...isFamily(family),
    loadSource(family),
    loadDestination(family, wordsOf(family)),
    nft.isIn(SETS[family].hairpins.name),
    nft.masquerade(),
  ]);
  return [
    untag,
    // The mark is cleared, or a tunnel's outer packet would be masqueraded too.
    [...has('mark', mark), ...change('mark', ~mark), nft.masquerade()],
    ...hairpins,
  ];
}

/**
 * NodePorts on localhost need route_localnet, which would open 127.0.0.1 to the neighbours. This is
 * a filter chain, since an untracked packet meets no NAT chain.
 */
function localhostGuard(): ChainSpec {
  const isFromNeighbour = [...loopback('iif', '!='), ...isToLocalhost()];
  const isTranslated = hasStatus(CONNTRACK_STATUS.SNAT | CONNTRACK_STATUS.DNAT);
  return {
    name: 'localhost-guard',
    base: { type: 'filter', hook: HOOKS.input, priority: 0 },
    rules: [
      [...isFromNeighbour, ...isTranslated, nft.accept()],
      [...isFromNeighbour, nft.drop()],
    ],
  };
}

function hasStatus(anyOf: number): Rule {
  return [nft.loadConntrack('status'), nft.bitwise(anyOf), nft.compare('!=', 0)];
}

function hasNote(note: number): Rule {
  return has('priority', TagBits.PREFIX_MASK | note, TagBits.PREFIX | note);
}
