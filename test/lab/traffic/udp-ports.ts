// The kernel may give a new UDP socket the port of one just closed. To every NAT that is the old flow
// going on, with its backend and its verdict, where a test means a new one.
import { createSocket, type Socket, type SocketType } from 'node:dgram';
import { once } from 'node:events';
import type { SocketOptions } from './types.ts';

/** About a quarter of the ephemeral ports. */
const REMEMBERED = 8192;
const recent = new Set<number>();

/** A socket on the port that was asked for, or else on one that this host has not used lately. */
export async function bindUdp(type: SocketType, options: SocketOptions): Promise<Socket> {
  for (;;) {
    const socket = createSocket(type).bind(options.localPort, options.localAddress);
    await once(socket, 'listening').catch((error: unknown) => {
      socket.close();
      throw error;
    });
    const { port } = socket.address();
    if (options.localPort || !recent.has(port)) {
      const [oldest = 0] = recent.add(port);
      if (recent.size > REMEMBERED) recent.delete(oldest);
      return socket;
    }
    socket.close();
  }
}
