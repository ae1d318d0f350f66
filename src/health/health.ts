import { collectDefaultMetrics, Counter, Gauge, type Registry } from 'prom-client';
import type { AgentConfig, ListenAddress } from '../config/agent-config.ts';
import { HoldfastError } from '../errors.ts';
import { log } from '../log.ts';
import type { Source } from '../kube/source.ts';
import type { SyncView } from '../sync/view.ts';
import { VERSION } from '../version.ts';
import { type Handler, Listener, NOT_FOUND } from './listener.ts';
import { metricsRoutes } from './metrics-routes.ts';
import { HealthCheckNodePorts } from './node-ports.ts';
import { healthz, isHealthy, livez, type Observation, problemsOf, readyz } from './verdict.ts';

export interface HealthDependencies {
  readonly config: AgentConfig;
  /** Served on /metrics, with whatever else has been registered in it. */
  readonly registry: Registry;
  readonly view: SyncView;
  readonly source: Pick<Source, 'status' | 'report'>;
  /** Why the datapath is not attached and verified, in words for an operator. Empty if it is. */
  readonly datapathFaults: () => readonly string[];
  /** Whether the datapath is in place wherever a balancer's traffic can enter the node. */
  readonly takesOutsideTraffic: () => Promise<boolean>;
}

/** Everything that the agent serves over HTTP: health paths, metrics and health-check node ports. */
export class Health {
  readonly #deps: HealthDependencies;
  readonly #nodePorts: HealthCheckNodePorts;
  readonly #listeners: Listener[] = [];
  #staleWhileReachableSince: number | undefined;

  constructor(dependencies: HealthDependencies) {
    this.#deps = dependencies;
    this.#nodePorts = new HealthCheckNodePorts({
      ...dependencies,
      isServing: async () =>
        (await dependencies.takesOutsideTraffic()) && isHealthy(this.#observe()),
    });
    this.#registerMetrics();
  }

  /** Does not wait for a port that is taken. It fails only under `--bind-address-hard-fail`. */
  async listen(): Promise<void> {
    const { config, registry, source } = this.#deps;
    source.report({ type: 'Normal', reason: 'Starting', note: `Holdfast ${VERSION}` });
    this.#nodePorts.listen();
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
    return async (path) => {
      const route = routes.get(path);
      const takesTraffic = path === '/healthz' && (await this.#deps.takesOutsideTraffic());
      const reply = route?.judge(this.#observe(), takesTraffic) ?? NOT_FOUND;
      route?.answers?.inc({ code: reply.status });
      return reply;
    };
  }

  #observe(): Observation {
    const { config, view, datapathFaults } = this.#deps;
    const now = Date.now();
    const source = this.#deps.source.status();
    const isStuck = source.kind === 'api' && source.stale && source.reachable;
    this.#staleWhileReachableSince = isStuck ? (this.#staleWhileReachableSince ?? now) : undefined;
    return {
      now,
      timeoutMs: 2 * config.syncPeriodMs,
      lastSyncAt: view.lastSyncAt,
      lagMs: view.lagMs,
      staleWhileReachableMs: now - (this.#staleWhileReachableSince ?? now),
      // A folder of manifests need not hold a Node.
      nodeEligible: view.nodeEligible ?? source.kind === 'manifests',
      source,
      faults: [...datapathFaults(), ...writeFaults(view.failedServices())],
    };
  }

  #registerMetrics(): void {
    const { registry } = this.#deps;
    const registers = [registry];
    const isReady = (): boolean => this.problems().length === 0;
    // The default precision wakes an idle agent a hundred times a second.
    collectDefaultMetrics({ register: registry, eventLoopMonitoringPrecision: 100 });
    new Gauge({
      name: 'holdfast_build_info',
      help: 'Always 1',
      labelNames: ['version'],
      registers,
    }).set({ version: VERSION }, 1);
    new Gauge({
      name: 'holdfast_ready',
      help: '1 while /readyz answers 200',
      registers,
      collect() {
        this.set(Number(isReady()));
      },
    });
  }
}

function writeFaults([first, ...others]: readonly string[]): string[] {
  if (first === undefined) return [];
  const services = others.length > 0 ? `${first} and ${others.length} more` : first;
  return [`${services} could not be written to the kernel`];
}
