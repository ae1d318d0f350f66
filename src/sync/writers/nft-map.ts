// Keeps the sets of the nftables table level with the BPF maps. It writes second, and a kill at any
// point is safe: a tag is published only after its element, and a backend with no tag yet leaves
// the packet to the fallback, which names old or new backends of the same port.
import { setImmediate as nextTurn } from 'node:timers/promises';
import {
  addressField,
  type Destinations,
  destinationsField,
} from '../../datapath/netfilter/fields.ts';
import type { RulesetOptions } from '../../datapath/netfilter/ruleset.ts';
import { ALL_SETS, SETS } from '../../datapath/netfilter/sets.ts';
import type { ElementChange, NatTable } from '../../datapath/netfilter/table.ts';
import type { SetSpec } from '../../datapath/netlink/nft-messages.ts';
import type { PortId } from '../../model/proxied-port.ts';
import { type Address, familyOf } from '../../net/address.ts';
import type { MapCache } from '../map-cache.ts';
import {
  elementsOf,
  member,
  type NatElement,
  rangeElements,
  sharedElementsOf,
} from './nft-elements.ts';
import {
  type Earlier,
  isSessionMarker,
  type NatNode,
  type NatPort,
  planNatPort,
  rangesOf,
} from './nft-plan.ts';
import { type UdpFlows, udpFlowsLeftBy } from './stale-udp.ts';
import type { PortTag, Tags } from './tags.ts';

const CHANGES_PER_TRANSACTION = 8192;
/** The kernel holds a page for each change's event until the commit ends, so small ones are faster. */
const CHANGES_PER_REBUILD_STEP = 512;
const GUARDS: readonly SetSpec[] = [SETS.IPv4.guarded, SETS.IPv6.guarded];
const YIELDED: readonly SetSpec[] = [SETS.IPv4.yielded, SETS.IPv6.yielded];

export interface NftWriterOptions {
  readonly cache: MapCache;
  readonly table: Pick<NatTable, 'installSets' | 'installRules' | 'elementsOf' | 'change'>;
  readonly tags: Tags;
}

export interface NodeState extends NatNode {
  readonly nodePortIPs: readonly Address[];
  /**
   * Where the node's own NAT rules come ahead of a Service. No two overlap.
   * Until those rules have been read, what an earlier agent wrote stays.
   */
  readonly yielded: readonly Destinations[] | undefined;
}

interface Step {
  readonly changes: ElementChange[];
  readonly added: PortTag[];
  readonly removed: PortTag[];
  /** The shared elements that have gained or lost a user, and whether each is in the table. */
  readonly shared: Map<string, readonly [element: NatElement, isThere: boolean]>;
  readonly udpFlows: UdpFlows[];
}

/** After any call has failed, only `rebuild` with `readTags` makes it right again. */
export class NftWriter {
  /** Elements written or deleted since the agent started. */
  writes = 0;
  readonly #options: NftWriterOptions;
  #ports = new Map<PortId, NatPort>();
  /** How many ports need each shared element. */
  readonly #users = new Map<string, number>();
  /** The ports on which the node may have a session, and each one's timeout in seconds. */
  readonly sessions = new Map<PortId, number>();
  #nodePortIPs: NatElement[] = [];
  #yielded: NatElement[] = [];
  #udpFlows: UdpFlows[] = [];
  /** During a rebuild: the ports that it has yet to visit. */
  #unvisited = new Map<PortId, Earlier>();
  /** During a rebuild: the elements in the kernel that no port has claimed yet. */
  readonly #unclaimed = new Map<SetSpec, Map<string, string>>();

  constructor(options: NftWriterOptions) {
    this.#options = options;
  }

  /**
   * Whatever the table holds, makes it right. `urgent` gives ports that have changed meanwhile. A new
   * table gets its rules first, so that each tag can be applied as soon as it is published. An old
   * one gets them last, so that an earlier release's serve from their own sets until these are full.
   */
  async rebuild(
    ruleset: RulesetOptions,
    node: NodeState,
    { readTags, urgent }: { readTags: boolean; urgent: () => Iterable<PortId> },
  ): Promise<void> {
    const { cache, table, tags } = this.#options;
    const existed = await table.installSets();
    if (!existed) table.installRules(ruleset);
    this.#unvisited = readTags
      ? new Map([...(await tags.adopt())].map(([id, tagged]) => [id, { tagged }]))
      : this.#ports;
    this.#ports = new Map();
    this.#users.clear();
    [this.#nodePortIPs, this.#yielded] = [[], []];
    this.#unclaimed.clear();
    if (existed) await this.#readElements();
    await this.setNode(node);

    let step = newStep();
    for (const id of new Set([...cache.ids(), ...this.#unvisited.keys()])) {
      if (!this.#ports.has(id)) this.#plan(id, node, step);
      if (step.changes.length < CHANGES_PER_REBUILD_STEP) continue;
      await this.#apply(step);
      await nextTurn();
      step = newStep();
      for (const changed of urgent()) this.#plan(changed, node, step);
    }
    for (const [set, elements] of this.#unclaimed) {
      for (const [key, from] of elements) step.changes.push({ set, key, from, to: undefined });
    }
    this.#unclaimed.clear();
    await this.#apply(step);
    if (existed) table.installRules(ruleset);
  }

  /** Ports that pass a frontend from one to another must come in one call. */
  update(ids: Iterable<PortId>, node: NatNode): Promise<void> {
    const step = newStep();
    for (const id of ids) this.#plan(id, node, step);
    return this.#apply(step);
  }

  /** Ends the node's session on each of these ports, and picks a new backend at random. */
  endSessions(ids: Iterable<PortId>, node: NatNode): Promise<void> {
    const step = newStep();
    for (const id of ids) this.#plan(id, node, step, { endsSession: true });
    return this.#apply(step);
  }

  /** Writes `nodePortIPs` and `yielded`. Any other change of the node needs a rebuild. */
  setNode(node: NodeState): Promise<void> {
    const nodePortIPs = node.nodePortIPs.map((each) =>
      member(SETS[familyOf(each)].nodePortIPs, addressField(each)),
    );
    const yielded =
      node.yielded?.map((each) => member(SETS[each.family].yielded, destinationsField(each))) ??
      this.#yielded;
    const step = newStep();
    this.#compare([...this.#nodePortIPs, ...this.#yielded], [...nodePortIPs, ...yielded], step);
    [this.#nodePortIPs, this.#yielded] = [nodePortIPs, yielded];
    return this.#apply(step);
  }

  /** The UDP flows that the writes since the last call may have left stale. */
  takeUdpFlows(): UdpFlows[] {
    const flows = this.#udpFlows;
    this.#udpFlows = [];
    return flows;
  }

  async #readElements(): Promise<void> {
    const { cache, table } = this.#options;
    for (const set of ALL_SETS) {
      const found = new Map<string, string>();
      for await (const page of table.elementsOf(set)) {
        for (const { key, value } of page) found.set(key, value);
        await nextTurn();
      }
      if (!YIELDED.includes(set)) this.#unclaimed.set(set, found);
      else for (const key of found.keys()) this.#yielded.push(member(set, key));
    }

    // A stale range must go first, since the kernel refuses one that overlaps it.
    const wanted = new Set<string>();
    for (const id of cache.ids()) {
      const { frontends = [], ranges } = cache.port(id) ?? {};
      if (!ranges) continue;
      for (const each of rangeElements(frontends, rangesOf(cache, id))) wanted.add(nameOf(each));
    }
    const step = newStep();
    for (const [set, found] of this.#unclaimed) {
      for (const [key, from] of set.hasRanges ? found : []) {
        if (!wanted.has(nameOf({ set, key })) && found.delete(key))
          step.changes.push({ set, key, from, to: undefined });
      }
    }
    await this.#apply(step);
  }

  #plan(id: PortId, node: NatNode, step: Step, { endsSession = false } = {}): void {
    const { cache, tags } = this.#options;
    const before = this.#ports.get(id);
    const earlier = before ?? this.#unvisited.get(id) ?? { tagged: [] };
    const tagged = earlier.tagged.filter((each) => !(endsSession && isSessionMarker(each)));
    const after = planNatPort(cache, id, node, { ...earlier, tagged }, tags);
    this.#unvisited.delete(id);
    if (after) this.#ports.set(id, after);
    else this.#ports.delete(id);
    if (after?.lists.Session) this.sessions.set(id, after.record.affinitySeconds);
    else this.sessions.delete(id);

    const leaving = new Set(earlier.tagged);
    for (const each of after?.tagged ?? []) if (!leaving.delete(each)) step.added.push([id, each]);
    for (const each of leaving) step.removed.push([id, each]);

    this.#compare(
      before ? elementsOf(before, after) : [],
      after ? elementsOf(after, before) : [],
      step,
    );
    for (const each of before ? sharedElementsOf(before) : []) this.#share(each, -1, step);
    for (const each of after ? sharedElementsOf(after) : []) this.#share(each, 1, step);
    const flows = udpFlowsLeftBy('record' in earlier ? earlier : undefined, after);
    for (const each of flows) step.udpFlows.push(each);
  }

  #compare(before: readonly NatElement[], after: readonly NatElement[], { changes }: Step): void {
    const leaving = new Map(before.map((each) => [nameOf(each), each]));
    for (const element of after) {
      const { set, key, value } = element;
      const old = leaving.size > 0 ? leaving.get(nameOf(element)) : undefined;
      const unclaimed = this.#unclaimed.get(set);
      const from = old?.value ?? unclaimed?.get(key);
      if (old) leaving.delete(nameOf(old));
      unclaimed?.delete(key);
      if (from !== value) changes.push({ set, key, from, to: value });
    }
    for (const { set, key, value } of leaving.values()) {
      changes.push({ set, key, from: value, to: undefined });
    }
  }

  #share(element: NatElement, growth: number, { shared }: Step): void {
    const name = nameOf(element);
    const users = this.#users.get(name) ?? 0;
    const wasUnclaimed = this.#unclaimed.get(element.set)?.delete(element.key) ?? false;
    if (!shared.has(name)) shared.set(name, [element, users > 0 || wasUnclaimed]);
    if (users + growth > 0) this.#users.set(name, users + growth);
    else this.#users.delete(name);
  }

  async #apply({ changes, added, removed, shared, udpFlows }: Step): Promise<void> {
    const { cache, table, tags } = this.#options;
    for (const [name, [{ set, key }, isThere]] of shared) {
      const [from, to] = [isThere, this.#users.has(name)].map((each) => (each ? '' : undefined));
      if (from !== to) changes.push({ set, key, from, to });
    }
    tags.delete(removed);
    if (changes.length > CHANGES_PER_TRANSACTION) changes.sort((a, b) => rank(a) - rank(b));
    for (let start = 0; start < changes.length; start += CHANGES_PER_TRANSACTION) {
      if (start > 0) await nextTurn();
      table.change(changes.slice(start, start + CHANGES_PER_TRANSACTION));
    }
    this.writes += changes.length;
    this.#udpFlows = this.#udpFlows.concat(udpFlows);
    await tags.write(added, cache.used.backends + cache.used.ports);
  }
}

function newStep(): Step {
  return { changes: [], added: [], removed: [], shared: new Map(), udpFlows: [] };
}

function nameOf({ set, key }: Pick<NatElement, 'set' | 'key'>): string {
  return set.name + key;
}

/** For a step of several transactions: a frontend comes after its backends and its guard. */
function rank({ set, to }: ElementChange): number {
  const isDeletion = to === undefined;
  if (set.key[0] === 'classid' || GUARDS.includes(set)) return isDeletion ? 3 : 0;
  return isDeletion ? 1 : 2;
}
