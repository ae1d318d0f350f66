import type { Registry } from 'prom-client';
import type { ApiContext } from '../api/context.ts';
import type { AgentConfig } from '../config/agent-config.ts';
import type { Datapath } from '../datapath/loader/datapath.ts';
import { areUplinksHooked } from '../datapath/observe/uplinks.ts';
import { Health } from '../health/health.ts';
import type { Source } from '../kube/source.ts';
import type { ClusterStore } from '../kube/store.ts';
import { log } from '../log.ts';
import { findKubeProxy } from '../migrate/presence.ts';
import type { ProxiedPort } from '../model/proxied-port.ts';
import { NatChooser } from '../nat/chooser.ts';
import type { MapCache } from '../sync/map-cache.ts';
import { pinnedNotes } from '../sync/pinned-notes.ts';
import { guardSnapshot } from '../sync/snapshot-guard.ts';
import { Sync } from '../sync/sync.ts';
import type { NetfilterNat } from '../sync/writers/netfilter-nat.ts';
import type { ServiceTables } from '../sync/writers/tables.ts';
import { Probe } from './probe/probe.ts';

export interface AgentParts {
  readonly config: AgentConfig;
  readonly registry: Registry;
  readonly store: ClusterStore;
  readonly source: Source;
  readonly datapath: Datapath;
  readonly tables: ServiceTables;
  readonly cache: MapCache;
  readonly netfilter: NetfilterNat;
  readonly builtIn: readonly ProxiedPort[];
}

/** Wires together the parts that have been opened. */
export class Agent {
  readonly parts: AgentParts;
  readonly sync: Sync;
  readonly health: Health;
  readonly nat: NatChooser;
  readonly #probe: Probe;

  constructor(parts: AgentParts) {
    const { config, store, source, datapath, netfilter } = (this.parts = parts);
    this.#probe = new Probe(datapath, config.cgroupRoot);
    this.nat = new NatChooser({ ...parts, datapath: netfilter });
    this.sync = new Sync({
      ...parts,
      limit: config.maxTableEntries,
      adopted: datapath.adopted,
      notes: pinnedNotes(config.bpfRoot),
      report: (event) => source.report(event),
    });
    this.health = new Health({
      ...parts,
      view: this.sync.view,
      datapathFaults: () => this.#faults(),
      takesOutsideTraffic: async () =>
        (datapath.natMode === 'bpf' || netfilter.faults().length === 0) &&
        areUplinksHooked(datapath),
    });

    // Tables that are already serving are newer than any snapshot.
    if (!datapath.adopted) {
      const listeners = [config.healthzAddress, config.metricsAddress];
      guardSnapshot(this.sync.desired, () => findKubeProxy(listeners));
    }
    store.on('node', () => void this.#followNode());
    this.sync.desired.on('all', () => void this.#followNode());
  }

  get apiContext(): ApiContext {
    const { config, source, datapath } = this.parts;
    return { config, source, datapath, view: this.sync.view, nat: this.nat, health: this.health };
  }

  /** Attaches once the tables are filled, then keeps checking them until `signal` aborts. */
  async serve(signal: AbortSignal): Promise<void> {
    const { datapath } = this.parts;
    await this.sync.firstSync();
    await this.#followNode();
    await this.nat.start(signal);
    await datapath.attach();

    const { services, writes } = this.sync.view.status();
    log.info({ services, writes, adopted: datapath.adopted }, 'Serving');
    await Promise.all([this.#probe.run(signal), this.sync.drift.run(signal)]);
  }

  /** If the Node is deleted, what it last said still holds. */
  async #followNode(): Promise<void> {
    const { store, datapath } = this.parts;
    if (store.node && this.sync.reconciler.mayWrite) await datapath.setNode(store.node);
  }

  #faults(): string[] {
    const faults = [...this.parts.datapath.faults(), ...this.parts.netfilter.faults()];
    if (faults.length === 0 && this.#probe.fault !== undefined) faults.push(this.#probe.fault);
    return faults;
  }
}
