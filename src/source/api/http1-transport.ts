import { request } from 'node:http';
import type { Socket } from 'node:net';
import type { Transport } from './transport.ts';

/**
 * For `http://` servers and for balancers that do not speak HTTP/2: one connection a request,
 * starting with `first`. There are no pings, so only the watches' deadlines find a dead link.
 */
export function http1Transport(server: URL, first: Socket, dial: () => Promise<Socket>): Transport {
  let spare: Socket | undefined = first;
  return {
    async send({ method, path, headers, body, signal }) {
      const taken = spare;
      spare = undefined;
      const socket = taken?.writable ? taken : await dial();
      return new Promise((resolve, reject) => {
        const options = { method, path, signal, headers: { ...headers, host: server.host } };
        request({ ...options, createConnection: () => socket })
          .on('error', reject)
          .on('response', (answer) => {
            resolve({ status: answer.statusCode ?? 0, headers: answer.headers, body: answer });
          })
          .end(body);
      });
    },
    close: () => void spare?.destroy(),
  };
}
