// Netfilter NAT's table and tags. The executor calls `update` after each plan, and the node's loop
// calls the rest. Nothing here retries: a failure leaves the state `outdated`.
import { EventEmitter } from 'node:events';
import { isDeepStrictEqual } from 'node:util';
import { Counter, type Registry } from 'prom-client';
import type { AgentConfig } from '../../config/agent-config.ts';
import { allowLocalhostDnat } from '../../config/kernel-tuning.ts';
import type { Datapath } from '../../datapath/loader/datapath.ts';
import { SerialQueue } from '../../datapath/loader/serial-queue.ts';
import { AddressFlags, SettingsFlags } from '../../datapath/maps/layout.gen.ts';
import type { Destinations } from '../../datapath/netfilter/fields.ts';
import type { RulesetOptions } from '../../datapath/netfilter/ruleset.ts';
import { NatTable } from '../../datapath/netfilter/table.ts';
import { log } from '../../log.ts';
import type { PortId } from '../../model/proxied-port.ts';
import { hash } from '../../model/schedule-tables.ts';
import type { MapCache } from '../map-cache.ts';
import type { ChangedPorts } from '../plan/changed-ports.ts';
import type { Counts } from '../plan/entries.ts';
import { NftWriter, type NodeState } from './nft-map.ts';
import { podMatchesOf } from './pod-match.ts';
import { takeIdleSessions } from './sessions.ts';
import { announceRemovedMembers, deleteStaleUdpEntries, type UdpFlows } from './stale-udp.ts';
import type { PortWriter } from './tables.ts';
import { Tags } from './tags.ts';

/** An `empty` table has its rules and no elements. */
export type NatTableState = 'absent' | 'outdated' | 'empty' | 'current';

export interface NetfilterNatOptions {
  readonly config: Pick<AgentConfig, 'nodeName' | 'masqueradeBit' | 'detectLocal'>;
  readonly registry: Registry;
  readonly datapath: Pick<Datapath, 'tables' | 'reserve' | 'chosenNat'>;
  readonly cache: MapCache;
  /** The netlink socket that owns the table. */
  readonly socket: number;
}

/** The node has changed, or someone else has changed the table. */
type Cause = 'node' | 'tampering';

/** All that the table depends on, but for the Services. */
interface Shape {
  readonly ruleset: RulesetOptions;
  readonly node: NodeState;
}

/** What is known of the kernel's table since it was last written whole. */
interface Written extends Shape {
  readonly tags: Tags;
  readonly writer: NftWriter;
}

export class NetfilterNat extends EventEmitter<{ outdated: [] }> implements PortWriter {
  readonly #options: NetfilterNatOptions;
  readonly #table: NatTable;
  /** Held by whatever writes the table or the tags, or copies the tags. */
  readonly #lock = new SerialQueue();
  readonly #sweeps = new SerialQueue();
  readonly #repairs: Counter;
  readonly #changedPorts = new Set<PortId>();
  /** Those that wait for a sweep. */
  #udpFlows: UdpFlows[] = [];
  #yielded: readonly Destinations[] | undefined;
  #state: NatTableState;
  #written: Written | undefined;
  /** What has outdated the table since a step last began. */
  readonly #causes = new Set<Cause>();
  #isRebuilding = false;

  constructor(options: NetfilterNatOptions) {
    super();
    this.#options = options;
    this.#table = new NatTable(options.socket);
    this.#state = this.#table.exists() ? 'outdated' : 'absent';
    this.#repairs = new Counter({
      name: 'holdfast_nat_table_repairs_total',
      help: "Times that netfilter NAT's nftables table was restored after a change from outside",
      registers: [options.registry],
    });
    // In any mode, since a saved ruleset that is loaded again may bring back an old table.
    this.#table.watch(() => {
      this.#causes.add('tampering');
      this.emit('outdated');
    });
  }

  get state(): NatTableState {
    return this.#causes.size === 0 ? this.#state : 'outdated';
  }

  /** Marks the nftables events that Holdfast itself causes. */
  get portId(): number {
    return this.#table.portId;
  }

  /** Grows the Service tables, and the tags with them: that loads the programs once, not twice. */
  reserve(need: Counts): Promise<void> {
    const { datapath } = this.#options;
    const tags = need.backends + need.ports;
    if (datapath.chosenNat === 'bpf' || tags <= datapath.tables.tags.capacity)
      return datapath.reserve(need);
    return this.#lock.run(() => datapath.reserve({ ...need, tags }));
  }

  async update({ ids, lostUdpFrontends }: ChangedPorts): Promise<void> {
    if (this.#state === 'absent') return;
    for (const id of ids) this.#changedPorts.add(id);
    for (const frontend of lostUdpFrontends) this.#udpFlows.push({ frontend });
    // A rebuild takes them between its own writes, so that a Service need not wait for its end.
    if (this.#isRebuilding) return;
    await this.#locked(() => this.#writeChangedPorts()).catch((err: unknown) => {
      // Most often it is a flush whose event is still on its way.
      log.debug({ err }, 'Could not change the nftables table, which will be written anew');
      this.emit('outdated');
    });
  }

  /** Call it when the maps that describe the node have been written. */
  async followNode(): Promise<void> {
    if (!this.#written && !this.#isRebuilding) return;
    const { ruleset, node } = await this.#readShape();
    const written = this.#written;
    const isSame = isDeepStrictEqual([ruleset, node], [written?.ruleset, written?.node]);
    if (!isSame) this.#causes.add('node');
  }

  /** Lets the node's own NAT rules come ahead of any Service at these destinations. */
  yieldAt(destinations: readonly Destinations[]): void {
    if (isDeepStrictEqual(destinations, this.#yielded)) return;
    this.#yielded = destinations;
    const isWritten = isDeepStrictEqual(destinations, this.#written?.node.yielded);
    if ((this.#written ?? this.#isRebuilding) && !isWritten) this.#causes.add('node');
  }

  /** Ends the node's own sessions that have timed out. Returns the time until the next can. */
  async endIdleSessions(): Promise<number> {
    let nextInMs = Infinity;
    await this.#locked(async () => {
      if (!this.#written) return;
      const { writer, node } = this.#written;
      const sessions = takeIdleSessions(writer.sessions, this.#options.datapath.tables);
      nextInMs = sessions.nextInMs;
      await writer.endSessions(sessions.idle, node);
    });
    return nextInMs;
  }

  /** Whatever the table holds, makes it right. */
  write(): Promise<void> {
    return this.#locked(async () => {
      const [began, causes] = [performance.now(), [...this.#causes]];
      this.#causes.clear();
      this.#state = 'outdated';
      this.#isRebuilding = true;
      try {
        await this.#rewrite(causes.every((cause) => cause === 'node') ? this.#written : undefined);
        while (this.#changedPorts.size > 0) await this.#writeChangedPorts();
      } finally {
        this.#isRebuilding = false;
      }
      this.#sweep();
      this.#state = 'current';
      if (!causes.includes('tampering')) return;
      this.#repairs.inc();
      const ms = Math.round(performance.now() - began);
      log.warn({ ms }, 'Restored the nftables table after a change from outside');
    });
  }

  /** Call it once the programs have stopped tagging. */
  empty(): Promise<void> {
    return this.#locked(async () => {
      this.#causes.clear();
      await this.#forgetTags();
      const exists = this.#table.exists();
      if (exists) {
        const { ruleset } = await this.#readShape();
        await this.#table.installSets();
        this.#table.installRules(ruleset);
        this.#table.empty();
      }
      this.#state = exists ? 'empty' : 'absent';
    });
  }

  /** Call it only when kube-proxy's NAT chains keep conntrack translating. */
  remove(): Promise<void> {
    return this.#locked(async () => {
      this.#causes.clear();
      await this.#forgetTags();
      this.#table.remove();
      this.#state = 'absent';
    });
  }

  checkTags(): Promise<void> {
    return this.#locked(async () => {
      if (!this.#written || (await this.#written.tags.looksWhole())) return;
      log.warn('Restoring tags that were changed from outside');
      this.#distrust();
    });
  }

  /** `intact` is what the table still holds, if only the node has changed. */
  async #rewrite(intact: Written | undefined): Promise<void> {
    const { datapath, cache } = this.#options;
    const { ruleset, node } = await this.#readShape();
    const known = this.#written;
    const tags = known?.tags ?? new Tags(datapath);
    const writer = known?.writer ?? new NftWriter({ cache, table: this.#table, tags });
    this.#written = { ruleset, node, tags, writer };

    const { nodePortIPs, yielded } = node;
    const butForAddresses = intact && [intact.ruleset, { ...intact.node, nodePortIPs, yielded }];
    if (isDeepStrictEqual(butForAddresses, [ruleset, node])) return writer.setNode(node);
    await writer.rebuild(ruleset, node, { readTags: !known, urgent: () => this.#takeChanged() });
    if (ruleset.localhostNodePorts) allowLocalhostDnat();
  }

  async #writeChangedPorts(): Promise<void> {
    const ids = this.#takeChanged();
    await this.#written?.writer.update(ids, this.#written.node);
    this.#sweep();
  }

  #takeChanged(): PortId[] {
    const ids = [...this.#changedPorts];
    this.#changedPorts.clear();
    return ids;
  }

  #sweep(): void {
    const { cache, datapath } = this.#options;
    if (!this.#written) return;
    this.#udpFlows = this.#udpFlows.concat(this.#written.writer.takeUdpFlows());
    if (this.#udpFlows.length === 0) return;
    void this.#sweeps.coalesce('sweep', async () => {
      const flows = this.#udpFlows.splice(0);
      // Any write that is under way ends first, or a flow would be sent to its old backend again.
      await this.#lock.run(() => undefined);
      // Until the table was written, its fallback could give a flow its old backend, and a lease.
      announceRemovedMembers(datapath.tables);
      await deleteStaleUdpEntries(flows, cache, datapath.tables).catch((err: unknown) => {
        log.warn({ err }, 'Could not move UDP flows off removed backends');
      });
    });
  }

  async #forgetTags(): Promise<void> {
    this.#written = undefined;
    const { map } = this.#options.datapath.tables.tags;
    for await (const { keys } of map.batches()) map.delete(keys);
  }

  async #readShape(): Promise<Shape> {
    const { config, datapath } = this.#options;
    const addresses = await datapath.tables.addresses.dump();
    const settings = datapath.tables.settings.get(0);
    const flags = settings?.flags ?? 0;
    const pods = podMatchesOf(config.detectLocal, settings);
    return {
      ruleset: {
        masqueradeBit: config.masqueradeBit,
        localhostNodePorts: (flags & SettingsFlags.LOCALHOST_NODE_PORTS) !== 0,
        pods,
      },
      node: {
        seed: hash(config.nodeName),
        masqueradeAll: (flags & SettingsFlags.MASQUERADE_ALL) !== 0,
        hasDetector: { IPv4: pods.IPv4 !== undefined, IPv6: pods.IPv6 !== undefined },
        yielded: this.#yielded,
        nodePortIPs: addresses
          .flatMap(({ key, value }) => (value.flags & AddressFlags.NODE_PORTS ? key : []))
          .sort(),
      },
    };
  }

  /** After a failure nothing is known of the table. */
  #locked(job: () => Promise<void>): Promise<void> {
    return this.#lock.run(() =>
      job().catch((error: unknown) => {
        this.#distrust();
        throw error;
      }),
    );
  }

  #distrust(): void {
    this.#written = undefined;
    this.#state = 'outdated';
  }
}
