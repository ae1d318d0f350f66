// Asks a proxy, over a socket that is open to it, for a connection to the API server.
import { once } from 'node:events';
import { type IncomingMessage, request } from 'node:http';
import { isIPv6, type Socket } from 'node:net';
import { ConnectError } from './errors.ts';
import { hostOf, portOf, type Route } from './routes.ts';

const SOCKS_PORT = 1080;

export function proxyPortOf(proxy: URL): number {
  return isSocks(proxy) ? Number(proxy.port) || SOCKS_PORT : portOf(proxy);
}

/** When this resolves, the socket leads to the route's host and port. */
export function openTunnel(socket: Socket, proxy: URL, route: Route): Promise<void> {
  return (isSocks(proxy) ? socksConnect : httpConnect)(socket, proxy, route);
}

function isSocks(proxy: URL): boolean {
  return proxy.protocol.startsWith('socks');
}

async function httpConnect(socket: Socket, proxy: URL, { host, port }: Route): Promise<void> {
  const target = `${isIPv6(host) ? `[${host}]` : host}:${port}`;
  const login = Buffer.from(decodeURIComponent(`${proxy.username}:${proxy.password}`));
  const headers = {
    host: target,
    ...(proxy.username && { 'proxy-authorization': `Basic ${login.toString('base64')}` }),
  };
  const call = request({
    method: 'CONNECT',
    path: target,
    headers,
    createConnection: () => socket,
  });
  const [{ statusCode = 0 }] = (await once(call.end(), 'connect')) as [IncomingMessage];
  if (statusCode === 200) return;
  // With 5xx the proxy reports that the server is down. Anything else will not pass by itself.
  const message = `the proxy answered ${statusCode}`;
  throw statusCode >= 500 ? new ConnectError(message) : new Error(message);
}

async function socksConnect(socket: Socket, proxy: URL, { host, port }: Route): Promise<void> {
  const { SocksClient } = await import('socks');
  await SocksClient.createConnection({
    existing_socket: socket,
    command: 'connect',
    destination: { host, port },
    proxy: {
      type: 5,
      host: hostOf(proxy),
      port: proxyPortOf(proxy),
      userId: decodeURIComponent(proxy.username),
      password: decodeURIComponent(proxy.password),
    },
  }).catch((cause: unknown) => {
    // Not as `cause`: the library's error carries the password.
    throw new ConnectError((cause as Error).message);
  });
}
