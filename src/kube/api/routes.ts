import { parseAddress } from '../../net/address.ts';
import type { ClusterStore } from '../store.ts';

export const API_SERVICE = 'default/kubernetes';
export const API_SERVICE_NAME = /^kubernetes\.default(\.svc(\..*)?)?$/;

/** One way to reach a server: the URL whose name is verified, and where to connect. */
export interface Route {
  readonly server: URL;
  readonly host: string;
  readonly port: number;
  readonly proxy: URL | undefined;
}

export function hostOf(server: URL): string {
  return server.hostname.replace(/^\[|\]$/g, '');
}

export function portOf(url: URL): number {
  return Number(url.port) || (url.protocol === 'https:' ? 443 : 80);
}

/** Whether only a Service proxy can make this address work, as far as the store can tell. */
export function isApiClusterIP(server: URL, store: ClusterStore): boolean {
  const address = parseAddress(hostOf(server));
  if (address === undefined) return API_SERVICE_NAME.test(server.hostname);
  return store.services.get(API_SERVICE)?.clusterIPs.includes(address) ?? false;
}

/** The `kubernetes` ClusterIP is tried only after the endpoints behind it, if those are known. */
export function routesTo(server: URL, proxy: URL | undefined, store: ClusterStore): Route[] {
  const slices = isApiClusterIP(server, store) ? store.slicesOf(API_SERVICE) : [];
  const direct = slices.flatMap(({ ports: [target], endpoints }) =>
    endpoints.flatMap(({ address, ready }) =>
      target && ready ? [{ server, host: address, port: target.port, proxy }] : [],
    ),
  );
  return [...direct, { server, host: hostOf(server), port: portOf(server), proxy }];
}
