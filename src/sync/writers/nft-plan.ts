// What netfilter NAT should know of a port, given what the BPF maps hold. It writes nothing.
import { BLOCK_SIZE } from '../../datapath/netfilter/fallback.ts';
import { ORIGINS, type Origin } from '../../datapath/netfilter/sets.ts';
import { type Backend, type Scope, SCOPES } from '../../model/endpoints.ts';
import type { FrontendKind } from '../../model/frontends.ts';
import type { PortId } from '../../model/proxied-port.ts';
import { type Address, type Family, familyOf } from '../../net/address.ts';
import { type Cidr, cidrContains } from '../../net/cidr.ts';
import type { MapCache } from '../map-cache.ts';
import { type FrontendEntry, isWhole, type PortRecord } from '../plan/entries.ts';
import { backendsOf } from '../port-state.ts';
import { keepingPlaces, stickySlot, weightedSlots } from './fallback.ts';

export interface NatTarget {
  readonly address: Address;
  readonly port: number;
}

/** A backend or a marker, with its entry in the map `tags`. */
export interface Tagged extends NatTarget {
  readonly tag: number;
}

/** What the fallback must know of the node. */
export interface NatNode {
  /** Makes each node keep its clients with another backend. */
  readonly seed: number;
  readonly masqueradeAll: boolean;
  readonly hasDetector: Readonly<Record<Family, boolean>>;
}

/** `Session` holds the backend of the node's own ClientIP session. */
const LIST_NAMES = [...SCOPES, 'Session'] as const;
export type ListName = (typeof LIST_NAMES)[number];

export interface List {
  readonly slots: readonly Tagged[];
  /** The blocks that hold the slots, and the one that lists them if there are several. */
  readonly blocks: readonly number[];
  readonly root: number;
}

/** Small, since one is kept for every port: the elements are derived from it when needed. */
export interface NatPort {
  readonly family: Family;
  readonly node: NatNode;
  readonly record: PortRecord;
  readonly frontends: readonly FrontendEntry[];
  readonly ranges: readonly Cidr[];
  readonly tagged: readonly Tagged[];
  readonly lists: Readonly<Partial<Record<ListName, List>>>;
  readonly onNode: readonly Address[];
  /** On a UDP port, the backends that may keep their flows, by `joinHostPort`. */
  readonly udpMembers: ReadonlyMap<string, NatTarget> | undefined;
}

export interface TagSource {
  /** In the block of one of `neighbours`, if it has room. `mayReuse` counts a former backend's. */
  newTag(neighbours: readonly Tagged[], mayReuse: boolean): number;
  newBlock(): number;
}

/** What the port had: after a restart, only its tags. What stays keeps its tag, and if it can its slot. */
export type Earlier = NatPort | { readonly tagged: readonly Tagged[]; readonly lists?: undefined };

// Markers are filed among the tags, which are pinned, so that they outlive the agent. No backend has
// this address, or port 0.
const NO_ADDRESS = '::';

function blockMarker(list: ListName, nth: number): NatTarget {
  return { address: NO_ADDRESS, port: 2 * BLOCK_SIZE * (LIST_NAMES.indexOf(list) + 1) + nth };
}

function sessionMarker({ address }: NatTarget): NatTarget {
  return { address, port: 0 };
}

export function isSessionMarker({ port }: NatTarget): boolean {
  return port === 0;
}

export function isBackend(target: NatTarget): boolean {
  return target.address !== NO_ADDRESS && !isSessionMarker(target);
}

/** Undefined for a port that no packet can reach. */
export function planNatPort(
  cache: MapCache,
  id: PortId,
  node: NatNode,
  earlier: Earlier,
  source: TagSource,
): NatPort | undefined {
  const { record, frontends = [], members } = cache.port(id) ?? {};
  const [first] = frontends;
  if (!first || !isWhole(record)) return undefined;
  const family = familyOf(first.address);
  // A socket may still have a former backend's tag, and must then get one that it could have chosen.
  const tags = new PortTags(earlier.tagged, source, !record.internalLocal);

  const inScope = (scope: Scope): Backend[] =>
    backendsOf(cache, id, record, scope).filter(({ address }) => familyOf(address) === family);
  const backends = { Cluster: inScope('Cluster'), Local: inScope('Local') };
  const all = [...backends.Cluster, ...backends.Local];
  for (const backend of all) tags.of(backend);

  const slotsOf = (name: ListName): Tagged[] => {
    const candidates = backends[name === 'Session' ? nodeScope(record) : name];
    if (candidates.length === 0) return [];
    if (name === 'Session') return sessionAmong(candidates, tags);
    if (record.affinitySeconds > 0 || record.balancing?.algorithm === 'source-hash')
      return stickySlot(candidates, node.seed).map((each) => tags.of(each));
    // The slots of a plain set already move as little as they can. A schedule's are sorted.
    if (!record.balancing?.[name]) return candidates.map((each) => tags.of(each));
    const wanted = weightedSlots(candidates).map((each) => tags.of(each));
    return keepingPlaces(earlier.lists?.[name]?.slots ?? [], wanted);
  };
  const lists: Partial<Record<ListName, List>> = {};
  for (const name of listsUsedBy(record, frontends)) {
    const slots = slotsOf(name);
    if (slots.length > 0) lists[name] = listOf(name, slots, tags);
  }

  return {
    family,
    node,
    record,
    frontends,
    ranges: rangesOf(cache, id),
    tagged: tags.all(),
    lists,
    onNode: [...new Set(all.filter(({ onNode }) => onNode).map(({ address }) => address))],
    udpMembers: first.protocol === 'UDP' ? new Map(members) : undefined,
  };
}

/** Follows bpf/select/select.h. The node's TCP is tagged in connect(), so BPF keeps its session. */
export function listFor(
  record: PortRecord,
  { protocol }: FrontendEntry,
  kind: FrontendKind,
  origin: Origin,
): ListName {
  const isLocal =
    kind === 'ClusterIP' ? record.internalLocal : record.externalLocal && origin === 'outside';
  const scope = isLocal ? 'Local' : 'Cluster';
  const hasSession = origin === 'node' && record.affinitySeconds > 0 && protocol !== 'TCP';
  return hasSession && scope === nodeScope(record) ? 'Session' : scope;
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

function nodeScope({ internalLocal }: PortRecord): Scope {
  return internalLocal ? 'Local' : 'Cluster';
}

function listsUsedBy(record: PortRecord, frontends: readonly FrontendEntry[]): Set<ListName> {
  const names = new Set<ListName>();
  for (const frontend of frontends) {
    if (!isWhole(frontend.value)) continue;
    for (const origin of ORIGINS) names.add(listFor(record, frontend, frontend.value.kind, origin));
  }
  return names;
}

/** A session keeps its backend while its marker exists. A new session picks at random. */
function sessionAmong(candidates: readonly Backend[], tags: PortTags): Tagged[] {
  const kept = candidates.filter((each) => tags.had(sessionMarker(each)));
  const chosen = kept.length > 0 ? kept.slice(0, 1) : stickySlot(candidates, Math.random());
  for (const backend of chosen) tags.of(sessionMarker(backend));
  return chosen.map((backend) => tags.of(backend));
}

function listOf(name: ListName, slots: readonly Tagged[], tags: PortTags): List {
  const blockAt = (nth: number): number => tags.of(blockMarker(name, nth)).tag;
  const length = Math.ceil(slots.length / BLOCK_SIZE);
  const blocks = Array.from({ length }, (_, nth) => blockAt(nth));
  return { slots, blocks, root: blockAt(length > 1 ? BLOCK_SIZE : 0) };
}

/** Collects the tags that a port needs now. */
class PortTags {
  readonly #source: TagSource;
  readonly #earlier: Map<string, Tagged>;
  readonly #wanted = new Map<string, Tagged>();
  readonly #neighbours: Tagged[];
  readonly #mayReuse: boolean;

  constructor(earlier: readonly Tagged[], source: TagSource, mayReuse: boolean) {
    this.#source = source;
    this.#mayReuse = mayReuse;
    this.#earlier = new Map(earlier.map((each) => [nameOf(each), each]));
    this.#neighbours = earlier.filter(({ address }) => address !== NO_ADDRESS);
  }

  had(target: NatTarget): boolean {
    return this.#earlier.has(nameOf(target));
  }

  of(target: NatTarget): Tagged {
    const name = nameOf(target);
    const tagged = this.#wanted.get(name) ?? this.#earlier.get(name) ?? this.#create(target);
    this.#wanted.set(name, tagged);
    return tagged;
  }

  all(): Tagged[] {
    return [...this.#wanted.values()];
  }

  #create({ address, port }: NatTarget): Tagged {
    if (address === NO_ADDRESS) return { address, port, tag: this.#source.newBlock() };
    const tagged = { address, port, tag: this.#source.newTag(this.#neighbours, this.#mayReuse) };
    this.#neighbours.push(tagged);
    return tagged;
  }
}

function nameOf({ address, port }: NatTarget): string {
  return `${port} ${address}`;
}
