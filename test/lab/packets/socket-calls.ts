// Runs in a host's worker: UDP sockets that carry any payload, to any number of peers.
import { createSocket, type Socket } from 'node:dgram';
import { once } from 'node:events';
import { connect, isIPv6 } from 'node:net';
import type { Target } from '../traffic/types.ts';

export interface UdpOptions {
  readonly type: 'udp4' | 'udp6';
  readonly address?: string;
  /** Several sockets may share a port that is given. */
  readonly port?: number;
  readonly peer?: Target;
}

export type Arrival = { address: string; port: number; hex: string } | { error: string };

interface OpenSocket {
  readonly socket: Socket;
  readonly arrivals: Arrival[];
}

const sockets: OpenSocket[] = [];
const opened = (handle: number): OpenSocket => sockets[handle] as OpenSocket;

export const socketCalls = {
  async openUdp({ type, address, port, peer }: UdpOptions): Promise<number> {
    const socket = createSocket({ type, reuseAddr: port !== undefined });
    await once(socket.bind(port, address), 'listening');
    if (peer) {
      socket.connect(peer.port, peer.address);
      await once(socket, 'connect');
    }
    const arrivals: Arrival[] = [];
    const note = (arrival: Arrival): void => void (arrivals.push(arrival), socket.emit('arrival'));
    socket.on('message', (data, { address, port }) =>
      note({ address, port, hex: data.toString('hex') }),
    );
    socket.on('error', ({ code = 'unknown' }: NodeJS.ErrnoException) => note({ error: code }));
    return sockets.push({ socket, arrivals }) - 1;
  },

  /** A failure to send is the socket's next arrival. */
  sendUdp(handle: number, hex: string, to?: Target): void {
    const { socket } = opened(handle);
    const data = Buffer.from(hex, 'hex');
    const sent = (error: Error | null): unknown => error && socket.emit('error', error);
    if (to) socket.send(data, to.port, to.address, sent);
    else socket.send(data, sent);
  },

  async receiveUdp(handle: number, timeoutMs: number): Promise<Arrival> {
    const { socket, arrivals } = opened(handle);
    if (arrivals.length === 0) {
      await once(socket, 'arrival', { signal: AbortSignal.timeout(timeoutMs) }).catch(() => {});
    }
    return arrivals.shift() ?? { error: 'ETIMEDOUT' };
  },

  closeUdp: (handle: number): void => void opened(handle).socket.close(),

  /** Connects a socket, and returns what `getpeername` says. */
  async peerName({
    protocol,
    address,
    port,
  }: Target): Promise<{ address?: string; port?: number }> {
    if (protocol === 'TCP') {
      const socket = connect({ host: address, port });
      await once(socket, 'connect');
      const peer = { address: socket.remoteAddress, port: socket.remotePort };
      socket.destroy();
      return peer;
    }
    const socket = createSocket(isIPv6(address) ? 'udp6' : 'udp4');
    socket.connect(port, address);
    await once(socket, 'connect');
    const peer = socket.remoteAddress();
    socket.close();
    return { address: peer.address, port: peer.port };
  },
};
