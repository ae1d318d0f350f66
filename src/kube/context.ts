import type { Logger } from 'pino';
import type { Registry } from 'prom-client';
import type { Clock } from './clock.ts';
import type { ClusterStore } from './store.ts';

/** What a source needs beside its own settings. */
export interface SourceContext {
  readonly store: ClusterStore;
  readonly log: Logger;
  readonly registry: Registry;
  readonly clock: Clock;
  readonly nodeName: string;
  readonly stateDir: string;
}
