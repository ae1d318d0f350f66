import type { Socket } from 'node:net';
import { TLSSocket } from 'node:tls';
import type { Clock } from '../clock.ts';
import { dial } from './dial.ts';
import { http1Transport } from './http1-transport.ts';
import { http2Transport } from './http2-transport.ts';
import type { TlsSettings } from './kubeconfig.ts';
import type { Route } from './routes.ts';
import type { Transport } from './transport.ts';

/** One link to one API server, with the requests that are in flight on it. */
export class Connection {
  readonly server: URL;
  readonly openedAt: number;
  readonly #transport: Transport;
  readonly #inFlight = new Map<AbortController, { readonly isWatch: boolean }>();
  #retiredFor: Error | undefined;

  static async open(
    route: Route,
    tls: TlsSettings,
    clock: Clock,
    stop: AbortSignal,
  ): Promise<Connection> {
    const socket = await dial(route, tls, ['h2', 'http/1.1'], clock, stop);
    return new Connection(route.server, socket, clock, () =>
      dial(route, tls, ['http/1.1'], clock, stop),
    );
  }

  private constructor(server: URL, socket: Socket, clock: Clock, redial: () => Promise<Socket>) {
    this.server = server;
    this.openedAt = clock.now();
    this.#transport =
      socket instanceof TLSSocket && socket.alpnProtocol === 'h2'
        ? http2Transport(server, socket, clock, {
            retired: (reason) => this.retire(reason),
            lost: (reason) => this.destroy(reason),
          })
        : http1Transport(server, socket, () =>
            redial().catch((error: unknown) => {
              this.retire(error as Error);
              throw error;
            }),
          );
  }

  get multiplexed(): boolean {
    return this.#transport.multiplexed;
  }

  get usable(): boolean {
    return this.#retiredFor === undefined;
  }

  /** Runs one request. If `request` is aborted, the reason for that is what is thrown. */
  async use(
    request: AbortController,
    isWatch: boolean,
    exchange: (transport: Transport) => Promise<void>,
  ): Promise<void> {
    if (this.#retiredFor) throw this.#retiredFor;
    this.#inFlight.set(request, { isWatch });
    try {
      await exchange(this.#transport).finally(() => request.signal.throwIfAborted());
    } finally {
      request.abort();
      this.#inFlight.delete(request);
      this.#closeIfDone();
    }
  }

  /** Lists may finish here. Watches move at once, since resuming one costs nothing. */
  retire(reason: Error): void {
    this.#retiredFor ??= reason;
    for (const [request, { isWatch }] of this.#inFlight) if (isWatch) request.abort(reason);
    this.#closeIfDone();
  }

  destroy(reason: Error): void {
    for (const request of this.#inFlight.keys()) request.abort(reason);
    this.retire(reason);
  }

  #closeIfDone(): void {
    // Not from inside one of the transport's own callbacks.
    if (!this.usable && this.#inFlight.size === 0) setImmediate(() => this.#transport.close());
  }
}
