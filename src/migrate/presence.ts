// Whether kube-proxy is running here. A pod cannot see the node's processes, and kube-proxy's ports
// may be ours already, so both are tried.
import { readdir, readFile, readlink } from 'node:fs/promises';
import { get } from 'node:http';
import type { ListenAddress } from '../config/agent-config.ts';
import { HEALTHZ_PORT, METRICS_PORT } from '../config/kube-proxy-settings.ts';
import { hasErrno } from '../errors.ts';
import { SERVER_NAME } from '../health/listener.ts';
import { joinHostPort } from '../net/address.ts';

const ANSWER_TIMEOUT_MS = 2000;
const LOOPBACK: Readonly<Record<string, string>> = { '0.0.0.0': '127.0.0.1', '::': '::1' };
const USUAL_LISTENERS = [HEALTHZ_PORT, METRICS_PORT].map((port) => ({
  address: '127.0.0.1',
  port,
}));

/** The evidence that it runs, or undefined. `alsoAt` adds to kube-proxy's usual two ports. */
export async function findKubeProxy(
  alsoAt: readonly (ListenAddress | undefined)[] = [],
): Promise<string | undefined> {
  const listeners = new Set(
    [...USUAL_LISTENERS, ...alsoAt].flatMap((where) =>
      where ? joinHostPort(LOOPBACK[where.address] ?? where.address, where.port) : [],
    ),
  );
  for (const listener of listeners) {
    if (await isAnothersListener(listener)) return `it listens on ${listener}`;
  }
  return findKubeProxyProcess();
}

export async function findKubeProxyProcess(): Promise<string | undefined> {
  const ownNamespace = await readlink('/proc/self/ns/net');
  for (const pid of (await readdir('/proc')).filter((name) => /^\d+$/.test(name))) {
    const name = await readFile(`/proc/${pid}/comm`, 'utf8').catch(() => '');
    if (name !== 'kube-proxy\n') continue;
    if ((await readlink(`/proc/${pid}/ns/net`).catch(() => '')) === ownNamespace)
      return `it is process ${pid}`;
  }
  return undefined;
}

function isAnothersListener(hostAndPort: string): Promise<boolean> {
  return new Promise((resolve) => {
    const signal = AbortSignal.timeout(ANSWER_TIMEOUT_MS);
    // This path is counted in nobody's metrics.
    const request = get(`http://${hostAndPort}/proxyMode`, { agent: false, signal }, (response) => {
      resolve(response.headers.server !== SERVER_NAME);
      response.destroy();
    });
    // Silence is a busy kube-proxy rather than none.
    request.on('error', (error) =>
      resolve(!hasErrno(error, 'ECONNREFUSED', 'EADDRNOTAVAIL', 'ENETUNREACH', 'EAFNOSUPPORT')),
    );
  });
}
