import { once } from 'node:events';
import { isDeepStrictEqual } from 'node:util';
import type { Registry } from 'prom-client';
import type { AgentConfig } from '../config/agent-config.ts';
import type { Datapath } from '../datapath/loader/datapath.ts';
import type { MapCache } from '../sync/map-cache.ts';
import { Health } from '../health/health.ts';
import { log } from '../log.ts';
import type { Locality } from '../model/endpoints.ts';
import type { ProxiedPort } from '../model/proxied-port.ts';
import { NatChooser } from '../nat/chooser.ts';
import type { Source } from '../kube/source.ts';
import type { ClusterStore } from '../kube/store.ts';
import { DriftWatch } from '../sync/drift.ts';
import { localityOf } from '../sync/locality.ts';
import { registerTableMetrics } from '../sync/metrics.ts';
import { Probe } from './probe/probe.ts';
import { Reconciler } from '../sync/reconciler.ts';
import type { NetfilterNat } from '../sync/writers/netfilter-nat.ts';
import type { ServiceTables } from '../sync/writers/tables.ts';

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

/** Joins the parts that have been opened: the store drives the tables, and the tables are watched. */
export class Agent {
  readonly parts: AgentParts;
  readonly health: Health;
  readonly reconciler: Reconciler;
  readonly drift: DriftWatch;
  readonly nat: NatChooser;
  readonly #probe: Probe;
  #here: Locality;

  constructor(parts: AgentParts) {
    const { config, registry, store, source, datapath } = (this.parts = parts);
    const limit = config.maxTableEntries;
    this.#here = localityOf(config, store.node);
    this.#probe = new Probe(datapath, config.cgroupRoot);
    this.health = new Health({ ...parts, datapathFaults: () => this.#faults() });
    this.reconciler = new Reconciler({
      ...parts,
      limit,
      here: () => this.#here,
      acceptsSnapshot: !datapath.adopted,
      report: (event) => source.report(event),
      syncStarted: (scope) => this.health.syncStarted(scope),
    });
    this.drift = new DriftWatch({ ...parts, reconciler: this.reconciler });
    this.nat = new NatChooser({ ...parts, datapath: parts.netfilter });
    registerTableMetrics(registry, this.reconciler, limit);

    store.on('node', () => void this.#followNode());
    store.on('completeness', () => void this.#followNode());
  }

  /** Attaches once the tables are filled, then keeps checking them until `signal` aborts. */
  async serve(signal: AbortSignal): Promise<void> {
    const { store, datapath } = this.parts;
    if (!this.reconciler.hasSynced) await once(this.reconciler, 'synced');
    await this.#followNode();
    await this.nat.start(signal);
    await datapath.attach();

    log.info(
      {
        services: store.services.size,
        writes: this.reconciler.programmer.totalWrites,
        adopted: datapath.adopted,
      },
      'Serving',
    );
    await Promise.all([this.#probe.run(signal), this.drift.run(signal)]);
  }

  /** If the Node is deleted, what it last said still holds. */
  async #followNode(): Promise<void> {
    const { config, store, datapath } = this.parts;
    const { node } = store;
    if (!node) return;
    const here = localityOf(config, node);
    if (!isDeepStrictEqual(here, this.#here)) {
      this.#here = here;
      this.reconciler.revisitAll();
    }
    if (this.reconciler.mayWrite) await datapath.setNode(node);
  }

  #faults(): string[] {
    const faults = [...this.parts.datapath.faults(), ...this.parts.netfilter.faults()];
    if (faults.length === 0 && this.#probe.fault !== undefined) faults.push(this.#probe.fault);
    const [unwritten, ...others] = this.reconciler.notices.servicesWith('ServiceNotProgrammed');
    if (unwritten !== undefined) {
      const services = others.length > 0 ? `${unwritten} and ${others.length} more` : unwritten;
      faults.push(`${services} could not be written to the kernel`);
    }
    return faults;
  }
}
