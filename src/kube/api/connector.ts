import { EventEmitter } from 'node:events';
import { messageOf } from '../../errors.ts';
import type { SourceContext } from '../context.ts';
import { Connection } from './connection.ts';
import type { Credentials } from './credentials.ts';
import { ConnectError } from './errors.ts';
import { proxyFor } from './proxy.ts';
import { isApiClusterIP, routesTo } from './routes.ts';

export const CLUSTER_IP_ADVICE =
  'the `kubernetes` ClusterIP works only once a Service proxy runs on this node; give the ' +
  "API server's real address with --master or --kubeconfig";

/** Keeps one connection for all requests. Each new one starts with the next address in turn. */
export class Connector extends EventEmitter<{ draining: [] }> {
  readonly #credentials: Credentials;
  readonly #context: Pick<SourceContext, 'clock' | 'log' | 'store'>;
  readonly #stop: AbortSignal;
  #current: Connection | undefined;
  #opening: Promise<Connection> | undefined;
  #turn = 0;
  #routeCount = 1;
  #server: URL | undefined;

  constructor(
    credentials: Credentials,
    context: Pick<SourceContext, 'clock' | 'log' | 'store'>,
    stop: AbortSignal,
  ) {
    super();
    this.#credentials = credentials;
    this.#context = context;
    this.#stop = stop;
    stop.addEventListener('abort', () => this.#current?.destroy(new Error('stopped')));
  }

  /** The server in use, or the last one tried. */
  get server(): URL | undefined {
    return this.#server;
  }

  get hasAlternatives(): boolean {
    return this.#routeCount > 1;
  }

  /** Makes the next request open a connection, to the next server if there are several. */
  drain(): void {
    this.#current?.drain();
  }

  async connection(): Promise<Connection> {
    if (this.#current?.usable) return this.#current;
    this.#opening ??= this.#open().finally(() => (this.#opening = undefined));
    return this.#opening;
  }

  async #open(): Promise<Connection> {
    const { clock, log, store } = this.#context;
    const { servers, tls, proxyUrl, inCluster } = await this.#credentials.forConnection();
    const routes = servers.flatMap((server) =>
      routesTo(server, proxyUrl ?? proxyFor(server), store),
    );
    const first = this.#turn % routes.length;
    this.#routeCount = routes.length;

    const parts = { clock, stop: this.#stop, onDraining: () => void this.emit('draining') };
    const failures: string[] = [];
    let unreachable = false;
    for (const route of [...routes.slice(first), ...routes.slice(0, first)]) {
      this.#server = route.server;
      this.#turn++;
      try {
        this.#current = await Connection.open(route, tls, parts);
        log.debug({ server: route.server.origin, via: route.host }, 'Connected to the API server');
        return this.#current;
      } catch (error) {
        unreachable ||= error instanceof ConnectError;
        failures.push(`${route.server.origin}: ${messageOf(error)}`);
      }
    }
    const needsProxy = inCluster || servers.every((server) => isApiClusterIP(server, store));
    const advice = needsProxy ? ` (${CLUSTER_IP_ADVICE})` : '';
    const message = `cannot reach ${failures.sort().join('; ')}${advice}`;
    throw unreachable ? new ConnectError(message) : new Error(message);
  }
}
