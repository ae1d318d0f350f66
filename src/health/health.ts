import { collectDefaultMetrics, Counter, Gauge, type Registry } from 'prom-client';
import type { AgentConfig, ListenAddress } from '../config/agent-config.ts';
import { HoldfastError } from '../errors.ts';
import { log } from '../log.ts';
import { FAMILIES } from '../net/address.ts';
import type { Source } from '../kube/source.ts';
import type { ClusterStore } from '../kube/store.ts';
import { VERSION } from '../version.ts';
import { type Handler, Listener, NOT_FOUND } from './listener.ts';
import { droppingPorts } from './local-endpoints.ts';
import { metricsRoutes } from './metrics-routes.ts';
import { HealthCheckNodePorts } from './node-ports.ts';
import { SyncTracker } from './sync-tracker.ts';
import { healthz, isHealthy, livez, type Observation, problemsOf, readyz } from './verdict.ts';

export interface HealthDependencies {
  readonly config: AgentConfig;
  /** Served on /metrics, with whatever else has been registered in it. */
  readonly registry: Registry;
  readonly store: ClusterStore;
  readonly source: Pick<Source, 'status' | 'report'>;
  /** Why the datapath is not attached and verified, in words for an operator. Empty if it is. */
  readonly datapathFaults: () => readonly string[];
}

/** Everything that the agent serves over HTTP: health paths, metrics and health-check node ports. */
export class Health {
  readonly #deps: HealthDependencies;
  readonly #syncs: SyncTracker;
  readonly #nodePorts: HealthCheckNodePorts;
  readonly #listeners: Listener[] = [];
  #deafSince: number | undefined;

  constructor(dependencies: HealthDependencies) {
    this.#deps = dependencies;
    this.#syncs = new SyncTracker(dependencies.store, dependencies.registry);
    this.#nodePorts = new HealthCheckNodePorts({
      ...dependencies,
      isHealthy: () => isHealthy(this.#observe()),
    });
    this.#registerMetrics();
  }

  /** Does not wait for a port that is taken. It fails only under `--bind-address-hard-fail`. */
  async listen(): Promise<void> {
    const { config, registry, source } = this.#deps;
    source.report({ type: 'Normal', reason: 'Starting', note: `Holdfast ${VERSION}` });
    const healthRoutes = this.#healthRoutes();
    for (const where of [config.healthzAddress, config.probeAddress]) {
      await this.#serve(where, healthRoutes, 'FailedToStartProxierHealthcheck');
    }
    await this.#serve(
      config.metricsAddress,
      metricsRoutes(config, registry),
      'FailedToStartMetricServer',
    );
  }

  /**
   * The reconciler calls this as it starts on the changes so far, and calls the result once they are
   * all in the kernel. If the sync fails it does not, and they count as unapplied until one succeeds.
   */
  syncStarted(scope: 'full' | 'partial'): () => void {
    const finished = this.#syncs.started(scope);
    return () => this.#nodePorts.update(finished());
  }

  /** Why /readyz fails. Empty when the agent is ready. */
  problems(): string[] {
    return problemsOf(this.#observe());
  }

  close(): void {
    this.#nodePorts.close();
    for (const listener of this.#listeners) listener.close();
  }

  async #serve(where: ListenAddress | undefined, handler: Handler, reason: string): Promise<void> {
    if (!where) return;
    const listener = new Listener(where, handler, { dualStack: true });
    this.#listeners.push(listener);
    const failure = await listener.start();
    if (failure === undefined) return;

    this.#deps.source.report({ type: 'Warning', reason, note: failure });
    if (this.#deps.config.bindAddressHardFail) {
      throw new HoldfastError(
        'conflict',
        `${failure}. Free it, or drop --bind-address-hard-fail to wait for it`,
      );
    }
    log.info({ reason: failure }, 'Waiting for a port; this is expected while kube-proxy runs');
  }

  #healthRoutes(): Handler {
    const counted = (name: string): Counter =>
      new Counter({
        name: `kubeproxy_proxy_${name}_total`,
        help: `Answers to /${name}, by HTTP status`,
        labelNames: ['code'],
        registers: [this.#deps.registry],
      });
    const routes = new Map([
      ['/healthz', { judge: healthz, answers: counted('healthz') }],
      ['/livez', { judge: livez, answers: counted('livez') }],
      ['/readyz', { judge: readyz, answers: undefined }],
    ]);
    return (path) => {
      const route = routes.get(path);
      const reply = route?.judge(this.#observe()) ?? NOT_FOUND;
      route?.answers?.inc({ code: reply.status });
      return reply;
    };
  }

  #observe(): Observation {
    const { config, store, datapathFaults } = this.#deps;
    const now = Date.now();
    const source = this.#deps.source.status();
    const deaf = source.kind === 'api' && source.stale && source.reachable;
    this.#deafSince = deaf ? (this.#deafSince ?? now) : undefined;
    return {
      now,
      timeoutMs: 2 * config.syncPeriodMs,
      lastSyncAt: this.#syncs.lastSyncAt,
      lagMs: this.#syncs.lagMs,
      deafMs: now - (this.#deafSince ?? now),
      // A folder of manifests need not hold a Node.
      nodeEligible: store.node?.eligible ?? source.kind === 'manifests',
      source,
      datapathFaults: datapathFaults(),
    };
  }

  #registerMetrics(): void {
    const { config, registry, store } = this.#deps;
    const gauge = (
      name: string,
      help: string,
      labelNames: string[],
      fill: (gauge: Gauge) => void,
    ): Gauge =>
      new Gauge({
        name,
        help,
        labelNames,
        registers: [registry],
        collect() {
          fill(this);
        },
      });

    // The default precision wakes an idle agent a hundred times a second.
    collectDefaultMetrics({ register: registry, eventLoopMonitoringPrecision: 100 });
    gauge('holdfast_build_info', 'Always 1', ['version'], (info) =>
      info.set({ version: VERSION }, 1),
    );
    gauge('holdfast_ready', '1 while /readyz answers 200', [], (ready) =>
      ready.set(Number(this.problems().length === 0)),
    );
    gauge(
      'kubeproxy_sync_proxy_rules_no_local_endpoints_total',
      'Service ports with the traffic policy Local whose endpoints are all on other nodes',
      ['ip_family', 'traffic_policy'],
      (ports) => {
        for (const family of FAMILIES) {
          for (const policy of ['internal', 'external']) ports.labels(family, policy).set(0);
        }
        for (const { family, policy } of droppingPorts(store, config.nodeName))
          ports.labels(family, policy).inc();
      },
    );
  }
}
