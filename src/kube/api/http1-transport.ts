import { Agent, request } from 'node:http';
import type { Socket } from 'node:net';
import type { Transport } from './transport.ts';

/** Node then probes ten times, a second apart. */
const KEEP_ALIVE_MS = 2000;

/**
 * For `http://` servers and for balancers that do not speak HTTP/2: a pool of connections that
 * starts with `first`. There are no pings, so TCP keep-alive finds a dead link.
 */
export function http1Transport(server: URL, first: Socket, dial: () => Promise<Socket>): Transport {
  const spare = [first];
  const agent = Object.assign(new Agent({ keepAlive: true, keepAliveMsecs: KEEP_ALIVE_MS }), {
    createConnection(_: unknown, done: (error: unknown, socket?: Socket) => void): void {
      const socket = spare.pop();
      if (socket?.writable) done(null, socket);
      else dial().then((dialled) => done(null, dialled), done);
    },
  });
  return {
    send: ({ method, path, headers, body, signal }) =>
      new Promise((resolve, reject) => {
        request({ agent, method, path, signal, headers: { ...headers, host: server.host } })
          .on('socket', (socket) => socket.setKeepAlive(true, KEEP_ALIVE_MS))
          .on('error', reject)
          .on('response', (answer) => {
            resolve({ status: answer.statusCode ?? 0, headers: answer.headers, body: answer });
          })
          .end(body);
      }),
    close() {
      spare.pop()?.destroy();
      agent.destroy();
    },
  };
}
