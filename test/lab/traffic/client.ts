// The test client: one socket, on which requests are made one after another and never repeated.
import { randomBytes } from 'node:crypto';
import type { RemoteInfo, Socket } from 'node:dgram';
import { connect, isIPv6 } from 'node:net';
import { createInterface } from 'node:readline';
import { parseAddress } from '../../../src/net/address.ts';
import type {
  Outcome,
  ProbeOptions,
  RequestOptions,
  SocketOptions,
  Target,
  Verdict,
} from './types.ts';
import { bindUdp } from './udp-ports.ts';

const DEFAULT_TIMEOUT_MS = 10_000;
const ID_LENGTH = 16;

const VERDICTS: Readonly<Record<string, Verdict>> = {
  ECONNREFUSED: 'refused',
  EPERM: 'dropped',
  ETIMEDOUT: 'dropped',
  EHOSTUNREACH: 'unreachable',
  ENETUNREACH: 'unreachable',
  EACCES: 'unreachable',
  EMSGSIZE: 'too-big',
};

interface Wire {
  send(line: string): void;
  close(): void;
}

export class Client {
  readonly #wire: Wire;
  #pending: { line: string; settle(outcome: Outcome): void } | undefined;
  /** A failure that came between requests, or that has ended the socket for good. */
  #failure: { outcome: Outcome; final: boolean } | undefined;

  constructor(target: Target, options: SocketOptions) {
    this.#wire =
      target.protocol === 'TCP' ? this.#openTcp(target, options) : this.#openUdp(target, options);
  }

  request(options: RequestOptions): Promise<Outcome> {
    const { bytes = ID_LENGTH, timeoutMs = DEFAULT_TIMEOUT_MS } = options;
    if (this.#pending) throw new Error('The previous request on this socket is still waiting');
    const failure = this.#failure;
    if (failure) {
      if (!failure.final) this.#failure = undefined;
      return Promise.resolve(failure.outcome);
    }
    return new Promise((resolve) => {
      const line = randomBytes(bytes).toString('base64').slice(0, bytes);
      const settle = (outcome: Outcome): void => {
        if (this.#pending?.line !== line) return;
        clearTimeout(timer);
        this.#pending = undefined;
        resolve(outcome);
      };
      // After a stall, timers run before sockets are read: give a waiting reply its turn.
      const timer = setTimeout(() => setImmediate(settle, { verdict: 'dropped' }), timeoutMs);
      this.#pending = { line, settle };
      this.#wire.send(line);
    });
  }

  close(): void {
    this.#wire.close();
  }

  #receive(reply: string): void {
    const [backend, source, sourcePort, echo = ''] = reply.split(' ');
    const pending = this.#pending;
    if (!pending || !pending.line.startsWith(echo.slice(0, ID_LENGTH))) return; // A late reply.
    pending.settle(
      echo === pending.line
        ? { verdict: 'answered', backend, source, sourcePort: Number(sourcePort) }
        : { verdict: 'garbled', error: 'the payload was damaged' },
    );
  }

  #fail(outcome: Outcome, final: boolean): void {
    if (final || !this.#pending) this.#failure ??= { outcome, final };
    this.#pending?.settle(outcome);
  }

  #openTcp({ address, port }: Target, { localAddress, localPort }: SocketOptions): Wire {
    const socket = connect({ host: address, port, localAddress, localPort, noDelay: true });
    socket.on('error', (error) => this.#fail(outcomeOf(error), true));
    socket.on('end', () => this.#fail({ verdict: 'reset', error: 'closed by the peer' }, true));
    createInterface({ input: socket })
      .on('error', () => {})
      .on('line', (line) => this.#receive(line));
    return { send: (line) => socket.write(`${line}\n`), close: () => socket.destroy() };
  }

  #openUdp({ address, port }: Target, options: SocketOptions): Wire {
    const receive = (message: Buffer, peer: RemoteInfo): void => {
      if (parseAddress(peer.address) === parseAddress(address) && peer.port === port) {
        this.#receive(message.toString());
      } else {
        this.#fail({ verdict: 'garbled', error: `reply from ${peer.address} ${peer.port}` }, false);
      }
    };
    const fail = (error: NodeJS.ErrnoException): void => this.#fail(outcomeOf(error), true);
    const bound = bindUdp(isIPv6(address) ? 'udp6' : 'udp4', options);
    const ready = new Promise<Socket>((resolve) => {
      bound.then((socket) => {
        socket.on('error', (error) => this.#fail(outcomeOf(error), false)).on('message', receive);
        if (options.unconnected) return resolve(socket);
        socket.connect(port, address, (error?: Error) => (error ? fail(error) : resolve(socket)));
      }, fail);
    });
    // Netfilter says EPERM both when it drops and when it rejects; only what follows tells which.
    const sent = (error: NodeJS.ErrnoException | null): void => {
      if (error && error.code !== 'EPERM') this.#fail(outcomeOf(error), false);
    };
    const send = (socket: Socket, line: string): void =>
      options.unconnected ? socket.send(line, port, address, sent) : socket.send(line, sent);
    return {
      send: (line) => void ready.then((socket) => send(socket, line)),
      close: () => void bound.then((socket) => socket.close(), fail),
    };
  }
}

/** One request on a socket of its own. */
export async function probe(target: Target, options: ProbeOptions): Promise<Outcome> {
  const client = new Client(target, options);
  const outcome = await client.request(options);
  client.close();
  return outcome;
}

function outcomeOf({ code = 'unknown' }: NodeJS.ErrnoException): Outcome {
  return { verdict: VERDICTS[code] ?? 'reset', error: code };
}
