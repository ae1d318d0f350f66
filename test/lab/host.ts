import { both, type PerFamily } from './addresses.ts';
import { Namespace } from './namespace.ts';
import { RemoteWorker } from './traffic/remote.ts';
import {
  type HttpResponse,
  type LoadOptions,
  type LoadReport,
  type Outcome,
  type ProbeOptions,
  type RequestOptions,
  type ServerOptions,
  type SocketOptions,
  type Target,
  TRANSPORTS,
} from './traffic/types.ts';
import { waitFor } from './wait.ts';

export const SERVER_PORT = 8080;

export interface Server {
  /** How many requests have arrived. */
  requests(): Promise<number>;
  close(): Promise<void>;
}

/** A TCP connection or a UDP socket that stays open. */
export interface Connection {
  /** The outcome of the request that opened it. */
  readonly first: Outcome;
  request(options?: RequestOptions): Promise<Outcome>;
  close(): Promise<void>;
}

export interface Load {
  /** Waits until about this many more requests have finished. */
  advance(requests: number): Promise<void>;
  stop(): Promise<LoadReport>;
}

/** A namespace with an address, which can send and serve traffic: a node, a pod or an outsider. */
export class Host extends Namespace {
  readonly address: PerFamily;
  #remote: RemoteWorker | undefined;

  protected constructor(name: string, address: PerFamily, parentCgroup?: string, netns?: string) {
    super(name, parentCgroup, netns);
    this.address = address;
  }

  /** A host with no link yet, for topologies that the lab does not offer. */
  static unplugged(name: string, address: PerFamily, parentCgroup?: string): Promise<Host> {
    return new Host(name, address, parentCgroup).open();
  }

  get #worker(): RemoteWorker {
    return (this.#remote ??= new RemoteWorker(this));
  }

  /** Answers requests with the host's name and the peer's address, over TCP and UDP by default. */
  async serve(options: Partial<ServerOptions> = {}): Promise<Server> {
    const handle = await this.#worker.call('serve', {
      name: this.name,
      addresses: both(this.address),
      port: SERVER_PORT,
      protocols: TRANSPORTS,
      ...options,
    });
    return {
      requests: () => this.#worker.call('countRequests', handle),
      close: () => this.#worker.call('closeServer', handle),
    };
  }

  /** One request on a new socket. It is never repeated, so a lost datagram shows. */
  probe(target: Target, options: ProbeOptions = {}): Promise<Outcome> {
    return this.#worker.call('probe', target, options);
  }

  /** The distinct results of many probes, sorted: backends' names, and verdicts of failures. */
  async survey(target: Target, probes = 64, options: ProbeOptions = {}): Promise<string[]> {
    const outcomes = await Promise.all(
      Array.from({ length: probes }, () => this.probe(target, options)),
    );
    return [...new Set(outcomes.map(({ backend, verdict }) => backend ?? verdict))].sort();
  }

  /** Opens a socket and makes a first request on it. */
  async connect(target: Target, options: SocketOptions & RequestOptions = {}): Promise<Connection> {
    const handle = await this.#worker.call('open', target, options);
    const request: Connection['request'] = (own = {}) => this.#worker.call('request', handle, own);
    const close = (): Promise<void> => this.#worker.call('closeClient', handle);
    return { first: await request(options), request, close };
  }

  /** Sends requests to each target in the background, counting failures. */
  async startLoad(targets: readonly Target[], options: LoadOptions = {}): Promise<Load> {
    const handle = await this.#worker.call('startLoad', targets, options);
    const sent = async (): Promise<number> => (await this.#worker.call('reportLoad', handle)).sent;
    const advance = async (requests: number): Promise<void> => {
      const goal = (await sent()) + requests;
      await waitFor(`${requests} requests from ${this.name}`, async () => (await sent()) >= goal);
    };
    return { advance, stop: () => this.#worker.call('stopLoad', handle) };
  }

  /** An HTTP request made from in here. */
  get(url: string): Promise<HttpResponse> {
    return this.#worker.call('get', url);
  }
}
