import type { Logger } from 'pino';
import type { Registry } from 'prom-client';
import type { Clock } from './clock.ts';
import type { Service } from './objects.ts';
import type { ClusterStore } from './store.ts';

/** What a source needs beside its own settings. */
export interface SourceContext {
  readonly store: ClusterStore;
  readonly log: Logger;
  readonly registry: Registry;
  readonly clock: Clock;
  readonly nodeName: string;
  readonly stateDir: string;
  readonly allowExternalIPs: boolean;
}

/** A Service as it may enter the store. Whoever sets `externalIPs` can intercept that address. */
export function permitted(service: Service, { allowExternalIPs }: SourceContext): Service {
  if (allowExternalIPs || service.externalIPs.length === 0) return service;
  return { ...service, externalIPs: [] };
}
