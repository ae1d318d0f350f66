import { mkdtempSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { setTimeout as delay } from 'node:timers/promises';
import { pino } from 'pino';
import { Registry } from 'prom-client';
import { ClusterStore } from '../../../src/kube/store.ts';

export function rawService(name: string, spec: object = {}, metadata: object = {}) {
  return {
    apiVersion: 'v1',
    kind: 'Service',
    metadata: { name, namespace: 'default', ...metadata },
    spec: { clusterIP: '10.96.0.10', ports: [{ port: 80 }], ...spec },
  };
}

export function rawSlice(service: string, addresses: string[], rest: object = {}) {
  return {
    apiVersion: 'discovery.k8s.io/v1',
    kind: 'EndpointSlice',
    metadata: {
      name: `${service}-1`,
      namespace: 'default',
      labels: { 'kubernetes.io/service-name': service },
    },
    addressType: 'IPv4',
    ports: [{ port: 8080 }],
    endpoints: addresses.map((address) => ({ addresses: [address] })),
    ...rest,
  };
}

/** A store, a registry and a logger whose lines can be searched. */
export function sourceParts() {
  const lines: string[] = [];
  const store = new ClusterStore();
  const registry = new Registry();
  return {
    store,
    registry,
    log: pino({ level: 'info' }, { write: (line: string) => void lines.push(line) }),
    logged: (pattern: RegExp) => lines.filter((line) => pattern.test(line)),
    names: () => [...store.services.values()].map(({ key }) => key.replace('default/', '')).sort(),
    metric: async (name: string) => {
      const { values } = await registry.getSingleMetric(name)!.get();
      return values.reduce((sum, { value }) => sum + value, 0);
    },
  };
}

const root = mkdtempSync(join(tmpdir(), 'holdfast-source-'));
process.on('exit', () => rmSync(root, { recursive: true, force: true }));

export function scratchFolder() {
  return mkdtempSync(join(root, 'folder-'));
}

export async function until(condition: () => unknown) {
  const deadline = Date.now() + 60_000;
  while (!(await condition())) {
    if (Date.now() > deadline) throw new Error(`timed out waiting for ${String(condition)}`);
    await delay(5);
  }
}
