// The test server. It answers each line with `NAME PEER-ADDRESS PEER-PORT LINE`.
import { createSocket } from 'node:dgram';
import { once } from 'node:events';
import { createServer, isIPv6, type Socket } from 'node:net';
import { createInterface } from 'node:readline';
import type { ServerOptions } from './types.ts';

export class EchoServer {
  requests = 0;
  readonly #name: string;
  readonly #open = new Set<() => void>();

  private constructor(name: string) {
    this.#name = name;
  }

  /** Binds each address by itself, so that a UDP reply leaves from the address that was asked. */
  static async start({ name, addresses, port, protocols }: ServerOptions): Promise<EchoServer> {
    const server = new EchoServer(name);
    for (const address of addresses) {
      if (protocols.includes('TCP')) await server.#listenTcp(address, port);
      if (protocols.includes('UDP')) await server.#listenUdp(address, port);
    }
    return server;
  }

  close(): void {
    for (const close of this.#open) close();
    this.#open.clear();
  }

  #answer(line: string, address?: string, port?: number): string {
    this.requests++;
    return `${this.#name} ${address} ${port} ${line}`;
  }

  async #listenTcp(host: string, port: number): Promise<void> {
    const listener = createServer({ noDelay: true }, (socket) => this.#converse(socket));
    await once(listener.listen({ host, port, backlog: 4096 }), 'listening');
    this.#open.add(() => listener.close());
  }

  #converse(socket: Socket): void {
    const close = (): void => void socket.destroy();
    this.#open.add(close);
    socket.on('close', () => this.#open.delete(close)).on('error', close);
    createInterface({ input: socket })
      .on('error', close)
      .on('line', (line) => {
        socket.write(`${this.#answer(line, socket.remoteAddress, socket.remotePort)}\n`);
      });
  }

  async #listenUdp(address: string, port: number): Promise<void> {
    const socket = createSocket({ type: isIPv6(address) ? 'udp6' : 'udp4', recvBufferSize: 4e6 });
    socket.on('message', (message, peer) => {
      const answer = this.#answer(message.toString(), peer.address, peer.port);
      // A reply that cannot be sent is the client's failure to report.
      socket.send(answer, peer.port, peer.address, () => {});
    });
    await once(socket.bind(port, address), 'listening');
    this.#open.add(() => socket.close());
  }
}
