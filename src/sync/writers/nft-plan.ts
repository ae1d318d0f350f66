// What the nftables table should hold for a port, given what the BPF maps hold. It has no effects.
import { TagBits } from '../../datapath/maps/layout.gen.ts';
import {
  backendField,
  frontendField,
  rangeField,
  tagField,
} from '../../datapath/netfilter/fields.ts';
import { FALLBACK_CHECKS_SOURCE, SETS } from '../../datapath/netfilter/ruleset.ts';
import type { Element, SetSpec } from '../../datapath/netlink/nft-messages.ts';
import { type Scope, SCOPES } from '../../model/endpoints.ts';
import type { FrontendKind } from '../../model/frontends.ts';
import type { PortId } from '../../model/proxied-port.ts';
import { type Address, type Family, familyOf } from '../../net/address.ts';
import { type Cidr, cidrContains } from '../../net/cidr.ts';
import type { MapCache } from '../map-cache.ts';
import { type FrontendEntry, isWhole, type PortRecord } from '../plan/entries.ts';
import { backendsOf } from '../port-state.ts';
import { stickySlot, weightedSlots } from './fallback.ts';

export interface NatElement extends Element {
  readonly set: SetSpec;
}

interface Target {
  readonly address: Address;
  readonly port: number;
}

/** A backend, one of `FALLBACK_TARGETS` or a `sessionMarker`, with the id in its tag. */
export interface Tagged extends Target {
  readonly tagId: number;
}

/** What the fallback must know of the node. */
export interface NatNode {
  /** Makes each node fall back on other backends. */
  readonly seed: number;
  readonly masqueradeAll: boolean;
  readonly hasDetector: Readonly<Record<Family, boolean>>;
}

/** Small, since one is kept for every port: the elements are derived from it when needed. */
export interface NatPort {
  readonly family: Family;
  readonly node: NatNode;
  readonly record: PortRecord;
  readonly frontends: readonly FrontendEntry[];
  readonly ranges: readonly Cidr[];
  readonly tagged: readonly Tagged[];
  readonly fallbacks: Readonly<Partial<Record<Scope, Fallback>>>;
}

interface Fallback {
  readonly tagId: number;
  readonly backends: readonly Target[];
}

/** A set's fallback has a tag of its own, filed under an address that no backend has. */
const FALLBACK_TARGETS: Readonly<Record<Scope, Target>> = {
  Cluster: { address: '::', port: 1 },
  Local: { address: '::', port: 2 },
};

/** Filed among the tags, which are pinned, so that the node's session outlives the agent. */
function sessionMarker({ address }: Target): Target {
  return { address, port: 0 };
}

export function tagOf(tagId: number): number {
  return TagBits.PREFIX + tagId * (TagBits.BAND_MASK + 1);
}

export function tagIdOf(tag: number): number {
  return (tag - TagBits.PREFIX) / (TagBits.BAND_MASK + 1);
}

/** Undefined for a port that no packet can reach. Whatever stays keeps its entry of `known`. */
export function planNatPort(
  cache: MapCache,
  id: PortId,
  node: NatNode,
  known: readonly Tagged[],
  newTagId: () => number,
): NatPort | undefined {
  const { record, frontends = [] } = cache.port(id) ?? {};
  const [first] = frontends;
  if (!first || !isWhole(record)) return undefined;
  const family = familyOf(first.address);

  const nameOf = ({ address, port }: Target): string => `${port} ${address}`;
  const earlier = new Map(known.map((each) => [nameOf(each), each]));
  const tagged = new Map<string, Tagged>();
  const tag = (target: Target): Tagged => {
    const name = nameOf(target);
    const entry = tagged.get(name) ??
      earlier.get(name) ?? { address: target.address, port: target.port, tagId: newTagId() };
    tagged.set(name, entry);
    return entry;
  };

  const nodeScope = record.internalLocal ? 'Local' : 'Cluster';
  const isSticky = record.affinitySeconds > 0 || record.balancing?.algorithm === 'source-hash';
  const slotsAmong = isSticky ? stickySlot : weightedSlots;
  const fallbacks: Partial<Record<Scope, Fallback>> = {};
  for (const scope of SCOPES) {
    const backends = backendsOf(cache, id, record, scope)
      .filter(({ address }) => familyOf(address) === family)
      .map((each) => [tag(each), each] as const);
    if (backends.length === 0) continue;
    const { tagId } = tag(FALLBACK_TARGETS[scope]);
    const all = [...new Map(backends).values()];
    const hasSession = record.affinitySeconds > 0 && scope === nodeScope;
    const kept = hasSession ? all.filter((each) => earlier.has(nameOf(sessionMarker(each)))) : [];
    const chosen = slotsAmong(kept.length > 0 ? kept : all, node.seed).map(tag);
    if (hasSession) chosen.map(sessionMarker).forEach(tag);
    fallbacks[scope] = { tagId, backends: chosen };
  }
  const ranges = rangesOf(cache, id);
  return { family, node, record, frontends, ranges, tagged: [...tagged.values()], fallbacks };
}

/** The elements that give these tags their meaning. */
export function tagElements(family: Family, tagged: readonly Tagged[]): NatElement[] {
  return tagged
    .filter(({ address, port }) => address !== FALLBACK_TARGETS.Cluster.address && port !== 0)
    .map((each) => backendElement(family, tagOf(each.tagId), each));
}

/** All of a port's other elements. */
export function fallbackElements(port: NatPort): NatElement[] {
  const sets = SETS[port.family];
  const elements = Object.values(port.fallbacks).flatMap(({ tagId, backends }) =>
    backends.map((each, index) => backendElement(port.family, tagOf(tagId) + index, each)),
  );
  for (const frontend of port.frontends) {
    if (!isWhole(frontend.value)) continue;
    const key = frontendField(frontend.address, frontend.protocol, frontend.port);
    const { kind } = frontend.value;
    if (!isGuarded(port, kind)) elements.push({ set: sets.frontends, key, value: '' });
    elements.push(
      { set: sets.node, key, value: tagField(fallbackTag(port, kind, 'node')) },
      { set: sets.forwarded, key, value: tagField(fallbackTag(port, kind, 'forwarded')) },
    );
  }
  return elements.concat(rangeElements(port.frontends, port.ranges));
}

export function rangeElements(
  frontends: readonly FrontendEntry[],
  ranges: readonly Cidr[],
): NatElement[] {
  return frontends.flatMap(({ address, protocol, port, value }) => {
    if (!isWhole(value) || value.kind !== 'LoadBalancer') return [];
    const set = SETS[familyOf(address)].sourceRanges;
    const frontend = frontendField(address, protocol, port);
    return ranges
      .filter((range) => familyOf(range.address) === familyOf(address))
      .map((range) => ({ set, key: rangeField(frontend, range), value: '' }));
  });
}

/** Without those that lie inside another, which the kernel would refuse. */
export function rangesOf(cache: MapCache, id: PortId): Cidr[] {
  const ranges = [...(cache.port(id)?.ranges?.values() ?? [])].map(({ range }) => range);
  const lengths = new Set(ranges.map(({ length }) => length));
  if (lengths.size < 2) return ranges;
  return ranges.filter(
    ({ address, length }) =>
      !ranges.some((other) => other.length < length && cidrContains(other, address)),
  );
}

function isGuarded({ record }: NatPort, kind: FrontendKind): boolean {
  return kind === 'LoadBalancer' && record.guarded;
}

function backendElement(family: Family, tag: number, { address, port }: Target): NatElement {
  return { set: SETS[family].backends, key: tagField(tag), value: backendField(address, port) };
}

/**
 * Follows bpf/select/select.h. Rules cannot tell a pod from an outsider, so a forwarded packet is
 * taken for a pod's at a ClusterIP and for an outsider's elsewhere. Neither opens anything.
 */
function fallbackTag(port: NatPort, kind: FrontendKind, origin: 'node' | 'forwarded'): number {
  const { record, node, family } = port;
  if (record.clusterCount === 0) return TagBits.REJECT;
  const isLocal =
    kind === 'ClusterIP' ? record.internalLocal : record.externalLocal && origin === 'forwarded';
  const fallback = port.fallbacks[isLocal ? 'Local' : 'Cluster'];
  if (!fallback) return TagBits.DROP;

  const masquerades =
    kind === 'ClusterIP'
      ? node.masqueradeAll || (origin === 'node' && node.hasDetector[family])
      : !isLocal;
  return (
    tagOf(fallback.tagId) +
    (masquerades ? TagBits.MASQUERADE : 0) +
    (isGuarded(port, kind) ? FALLBACK_CHECKS_SOURCE : 0) +
    (fallback.backends.length - 1)
  );
}
