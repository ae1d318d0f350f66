import type { ObjectKey } from './objects.ts';

export interface SourceStatus {
  readonly kind: 'api' | 'manifests';
  /** The server in use, or the folder. */
  readonly location: string;
  /** Time since the store was last known to match the source; undefined if it never has. */
  readonly ageMs: number | undefined;
  /** The age has passed its bound, or there is no complete data yet. */
  readonly stale: boolean;
  /** Whether the source answers at all. Stale yet reachable means that a restart might help. */
  readonly reachable: boolean;
  readonly lastError: string | undefined;
}

/** A Kubernetes Event, about a Service or else about this Node. */
export interface ClusterEvent {
  readonly type: 'Normal' | 'Warning';
  readonly reason: string;
  readonly note: string;
  readonly service?: ObjectKey;
}

/** Keeps a `ClusterStore` up to date from the moment it is made until it is stopped. */
export interface Source {
  status(): SourceStatus;
  /** Best effort: never throws and never blocks. */
  report(event: ClusterEvent): void;
  stop(): Promise<void>;
}
