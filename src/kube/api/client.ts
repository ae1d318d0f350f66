import { pipeline, type Readable } from 'node:stream';
import { setImmediate as nextTurn } from 'node:timers/promises';
import { createGunzip } from 'node:zlib';
import { hasErrno, messageOf } from '../../errors.ts';
import type { Clock } from '../clock.ts';
import type { Connection } from './connection.ts';
import type { Connector } from './connector.ts';
import type { Credentials } from './credentials.ts';
import { ConnectionLost, StatusError, type Status } from './errors.ts';
import type { ApiMetrics } from './metrics.ts';
import type { AdaptiveTimeout } from './adaptive-timeout.ts';
import type { RateLimit } from './rate-limit.ts';
import type { HttpResponse, Transport } from './transport.ts';

export interface ApiRequest {
  /** With its query. */
  readonly path: string;
  /** Makes the request a POST. */
  readonly body?: object;
  /** Makes the request a watch, which may be silent for this long once it is open. */
  readonly watchMs?: number;
  /** How long the server may be silent, beyond `watchMs`. */
  readonly timeout: AdaptiveTimeout;
  readonly signal: AbortSignal;
  /** Called when the server has accepted the request. */
  readonly onOpen?: (connection: Pick<Connection, 'usable'>) => void;
  readonly onData?: (chunk: Buffer) => void;
}

interface ClientParts {
  readonly connector: Connector;
  readonly credentials: Credentials;
  readonly rateLimit: RateLimit;
  readonly metrics: ApiMetrics;
  readonly clock: Clock;
}

const GUNZIP_CHUNK_BYTES = 128 * 1024;
const WATCH_BYTES_PER_TURN = 16 * 1024;
const MAX_STATUS_BYTES = 16 * 1024;
/** A balancer may pick a better server for a new connection, but handshakes are not free. */
const KEEP_FAILING_SERVER_MS = 10_000;

/**
 * Makes single requests. None is retried here, none is ended while data keeps coming, and the
 * failure of one never ends another: at most it drains the connection.
 */
export class ApiClient {
  readonly #parts: ClientParts;

  constructor(parts: ClientParts) {
    this.#parts = parts;
  }

  async request(request: ApiRequest): Promise<void> {
    const { connector, credentials, rateLimit, metrics, clock } = this.#parts;
    const method = request.body ? 'POST' : 'GET';
    const isWatch = request.watchMs !== undefined;
    const startedAt = clock.now();
    const attempt = new AbortController();
    const abort = (): void => attempt.abort(request.signal.reason);
    request.signal.addEventListener('abort', abort);
    let answered = false as boolean;
    const count = (code: string): void => {
      answered = true;
      metrics.requests.inc({ code, method, host: connector.server?.host ?? '' });
    };

    try {
      await connector.connection();
      if (!isWatch) await rateLimit.take(request.signal);
      const headers = await credentials.forRequest();
      // Asked for again, since it may have been drained during those waits.
      const connection = await connector.connection();
      request.signal.throwIfAborted();
      await connection.use(attempt, (transport) =>
        this.#exchange(request, { connection, transport, attempt, headers, count }),
      );
      request.timeout.reset();
    } catch (error) {
      if (!answered) count('<error>');
      if (!hasErrno(error, 'ECONNRESET', 'EPIPE', 'ETIMEDOUT')) throw error;
      throw new ConnectionLost(messageOf(error), { cause: error });
    } finally {
      request.signal.removeEventListener('abort', abort);
      const labels = { verb: method, host: connector.server?.host ?? '' };
      if (!isWatch) metrics.requestSeconds.observe(labels, (clock.now() - startedAt) / 1000);
    }
  }

  async #exchange(request: ApiRequest, via: Exchange): Promise<void> {
    const { clock } = this.#parts;
    const { connection, transport, attempt } = via;
    const { timeout, watchMs = 0 } = request;
    let quietFrom = clock.now();
    const checkSilence = (): void => {
      const leftMs = quietFrom + timeout.ms - clock.now();
      if (leftMs > 0) return void (cancelTimer = clock.after(leftMs, checkSilence));
      const reason = new Error('the connection is open, but answers do not come through it');
      timeout.increase();
      attempt.abort(reason);
      connection.drain();
    };
    let cancelTimer = clock.after(timeout.ms, checkSilence);

    try {
      const response = await transport.send({
        method: request.body ? 'POST' : 'GET',
        path: connection.server.pathname.replace(/\/$/, '') + request.path,
        headers: {
          ...via.headers,
          'user-agent': 'holdfast',
          accept: 'application/json',
          'accept-encoding': request.watchMs === undefined ? 'gzip' : 'identity',
          ...(request.body && { 'content-type': 'application/json' }),
        },
        body: request.body && JSON.stringify(request.body),
        signal: attempt.signal,
      });
      via.count(String(response.status));
      if (response.status >= 300)
        throw this.#onStatusError(await statusErrorOf(response), request, connection);

      quietFrom = clock.now() + watchMs;
      request.onOpen?.(connection);
      const body = bodyOf(response);
      for await (const chunk of request.watchMs === undefined ? body : inSmallPieces(body)) {
        attempt.signal.throwIfAborted();
        request.onData?.(chunk as Buffer);
        quietFrom = Math.max(quietFrom, clock.now());
      }
    } finally {
      cancelTimer();
    }
  }

  /** Drains the connection if another might do better. */
  #onStatusError(error: StatusError, request: ApiRequest, connection: Connection): StatusError {
    const { connector, credentials, clock } = this.#parts;
    const isServerFault = error.code >= 500 && !error.versionTooLarge && !request.body;
    const isOld = clock.now() - connection.openedAt > KEEP_FAILING_SERVER_MS;
    if (error.code === 401) credentials.forget();
    if (error.code === 401 || (isServerFault && (connector.hasAlternatives || isOld))) {
      connection.drain();
    }
    return error;
  }
}

interface Exchange {
  readonly connection: Connection;
  readonly transport: Transport;
  readonly attempt: AbortController;
  readonly headers: Record<string, string>;
  readonly count: (code: string) => void;
}

function bodyOf({ headers, body }: HttpResponse): Readable {
  if (headers['content-encoding'] !== 'gzip') return body;
  // An error in either stream reaches whoever reads the last one.
  return pipeline(body, createGunzip({ chunkSize: GUNZIP_CHUNK_BYTES }), () => undefined);
}

/** A backlog arrives by the megabyte. Parsed in one turn, it would hold up new pods' devices. */
async function* inSmallPieces(body: AsyncIterable<Buffer>): AsyncGenerator<Buffer> {
  let sinceYield = 0;
  for await (const chunk of body) {
    for (let start = 0; start < chunk.length; start += WATCH_BYTES_PER_TURN) {
      if (sinceYield >= WATCH_BYTES_PER_TURN) {
        await nextTurn();
        sinceYield = 0;
      }
      const piece = chunk.subarray(start, start + WATCH_BYTES_PER_TURN);
      sinceYield += piece.length;
      yield piece;
    }
  }
}

async function statusErrorOf(response: HttpResponse): Promise<StatusError> {
  const { status, headers } = response;
  let text = '';
  for await (const chunk of bodyOf(response)) {
    text += String(chunk);
    if (text.length > MAX_STATUS_BYTES) break;
  }
  try {
    return new StatusError(status, JSON.parse(text) as Status, headers['retry-after']);
  } catch {
    return new StatusError(status, { message: text }, headers['retry-after']);
  }
}
