// Sockets that the lab's own client has no use for.
import { randomUUID } from 'node:crypto';
import { type Family, parseAddress } from '../../../src/net/address.ts';
import type { Host } from '../host.ts';
import { RemoteWorker } from '../traffic/remote.ts';
import type { Outcome, Target } from '../traffic/types.ts';
import type { UdpOptions } from './socket-calls.ts';

const PATIENCE_MS = 10_000;
const workers = new WeakMap<Host, RemoteWorker>();

function workerOf(host: Host): RemoteWorker {
  const worker = workers.get(host) ?? new RemoteWorker(host);
  workers.set(host, worker);
  return worker;
}

export interface Datagram {
  readonly from: Target;
  readonly data: Buffer;
}

/** A UDP socket that carries any payload, to any number of peers. Errors are thrown. */
export class UdpSocket {
  readonly #worker: RemoteWorker;
  readonly #handle: number;
  readonly #connected: boolean;

  private constructor(worker: RemoteWorker, handle: number, connected: boolean) {
    this.#worker = worker;
    this.#handle = handle;
    this.#connected = connected;
  }

  static async open(
    host: Host,
    family: Family,
    options: Omit<UdpOptions, 'type'> = {},
  ): Promise<UdpSocket> {
    const worker = workerOf(host);
    const type = family === 'IPv4' ? 'udp4' : 'udp6';
    const handle = await worker.call('openUdp', { type, ...options });
    return new UdpSocket(worker, handle, options.peer !== undefined);
  }

  send(to: Target, data: Buffer): Promise<void> {
    const hex = data.toString('hex');
    return this.#worker.call('sendUdp', this.#handle, hex, this.#connected ? undefined : to);
  }

  async receive(): Promise<Datagram> {
    const arrival = await this.#worker.call('receiveUdp', this.#handle, PATIENCE_MS);
    if ('error' in arrival) throw new Error(`The socket got ${arrival.error}`);
    const address = parseAddress(arrival.address) ?? arrival.address;
    const from: Target = { protocol: 'UDP', address, port: arrival.port };
    return { from, data: Buffer.from(arrival.hex, 'hex') };
  }

  /** The next datagram, which must come from `peer`. */
  async receiveFrom(peer: Target): Promise<Buffer> {
    const { from, data } = await this.receive();
    if (from.address === parseAddress(peer.address) && from.port === peer.port) return data;
    throw new Error(`The reply came from ${from.address} port ${from.port}`);
  }

  /** One request to a lab server. */
  async ask(target: Target): Promise<Outcome> {
    const line = randomUUID();
    await this.send(target, Buffer.from(line));
    return outcomeOfReply(await this.receiveFrom(target), line);
  }

  close(): Promise<void> {
    return this.#worker.call('closeUdp', this.#handle);
  }
}

/** Reads a lab server's reply to `line`. */
export function outcomeOfReply(reply: Buffer | string, line: string): Outcome {
  const [backend, source, sourcePort, echo] = reply.toString().trimEnd().split(' ');
  if (echo !== line) return { verdict: 'garbled', error: 'the payload was damaged' };
  return { verdict: 'answered', backend, source, sourcePort: Number(sourcePort) };
}

/** What `getpeername` says of a socket that is connected to the target. */
export function peerName(host: Host, target: Target): Promise<{ address?: string; port?: number }> {
  return workerOf(host).call('peerName', target);
}
