// The one long-lived process in each host, which owns its sockets and takes calls from the test.
import { once } from 'node:events';
import { get, type IncomingMessage } from 'node:http';
import { text } from 'node:stream/consumers';
import { socketCalls } from '../packets/socket-calls.ts';
import { Client, probe } from './client.ts';
import { LoadRunner } from './load.ts';
import { EchoServer } from './server.ts';
import type {
  HttpResponse,
  LoadOptions,
  RequestOptions,
  ServerOptions,
  SocketOptions,
  Target,
} from './types.ts';

export type Calls = typeof calls;
export interface Call {
  readonly id: number;
  readonly method: keyof Calls;
  readonly args: unknown[];
}
export interface Reply {
  readonly id: number;
  readonly result?: unknown;
  readonly error?: string;
}

const HTTP_TIMEOUT_MS = 10_000;

/** Objects that the test refers to by number. */
class Handles<T> {
  readonly #items: T[] = [];

  add(item: T): number {
    return this.#items.push(item) - 1;
  }

  get(handle: number): T {
    return this.#items[handle] as T;
  }
}

const servers = new Handles<EchoServer>();
const clients = new Handles<Client>();
const loads = new Handles<LoadRunner>();

const calls = {
  ...socketCalls,
  probe,
  serve: async (options: ServerOptions) => servers.add(await EchoServer.start(options)),
  countRequests: (server: number) => servers.get(server).requests,
  closeServer: (server: number) => servers.get(server).close(),

  open: (target: Target, options: SocketOptions) => clients.add(new Client(target, options)),
  request: (client: number, options: RequestOptions) => clients.get(client).request(options),
  closeClient: (client: number) => clients.get(client).close(),

  startLoad: (targets: readonly Target[], options: LoadOptions) =>
    loads.add(new LoadRunner(targets, options)),
  reportLoad: (load: number) => loads.get(load).report,
  stopLoad: (load: number) => loads.get(load).stop(),

  async get(url: string): Promise<HttpResponse> {
    const request = get(url, { agent: false, signal: AbortSignal.timeout(HTTP_TIMEOUT_MS) });
    const [response] = (await once(request, 'response')) as [IncomingMessage];
    const { statusCode: status = 0, headers } = response;
    return { status, headers, body: await text(response) };
  },
};

process.on('disconnect', () => process.exit());
process.on('message', async ({ id, method, args }: Call) => {
  try {
    const result = await (calls[method] as (...args: unknown[]) => unknown)(...args);
    process.send?.({ id, result } satisfies Reply);
  } catch (error) {
    process.send?.({ id, error: String(error) } satisfies Reply);
  }
});
