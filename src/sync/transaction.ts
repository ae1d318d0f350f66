import type { ObjectKey } from '../kube/objects.ts';
import type { PortId, ProxiedPort } from '../model/proxied-port.ts';
import type { Counts } from './plan/entries.ts';
import type { ServiceResult } from './service-result.ts';

/** A Service to bring up to date, or the id of a port that may belong to none. */
export type WorkItem = ObjectKey | PortId;

/** Planning and writing this many entries takes about 5 ms, which other work has to wait. */
export const TRANSACTION_ENTRIES = 1024;

/** Changes that are planned together. Each write is atomic; the whole is not. */
export class Transaction {
  readonly items = new Set<WorkItem>();
  readonly changes = new Map<PortId, ProxiedPort | undefined>();
  readonly schedules = new Set<bigint>();
  /** The Services that are up to date once the changes are written. */
  readonly results: ServiceResult[] = [];
  /** Services that are too large for one transaction, and were left out. */
  readonly tooLarge = new Set<ObjectKey>();
  /** What the tables will hold afterwards. */
  used: Counts;
  /** About how many entries the planner has to compare. */
  size = 0;

  constructor(used: Counts) {
    this.used = used;
  }

  get isFull(): boolean {
    return this.size >= TRANSACTION_ENTRIES;
  }
}
