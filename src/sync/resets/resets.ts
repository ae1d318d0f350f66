// `holdfast.io/on-backend-removed: reset`.
import { existsSync } from 'node:fs';
import { setTimeout as sleep } from 'node:timers/promises';
import { Counter, type Registry } from 'prom-client';
import type { Datapath } from '../../datapath/loader/datapath.ts';
import type { Tuple } from '../../datapath/netlink/conntrack.ts';
import { inTurns } from '../../turns.ts';
import { sendSegment } from '../../datapath/segment.ts';
import type { ObjectKey } from '../../kube/objects.ts';
import { log } from '../../log.ts';
import type { DesiredState } from '../desired.ts';
import type { MapCache } from '../map-cache.ts';
import { cutEntries, cutFlows, stillWaiting } from './cut.ts';
import { addressesIn, asksForResets, nameOfRemoval, type Removal, removalsOf } from './removals.ts';

/** An endpoint that moves from one slice to another may be in neither for a moment. */
const GRACE_MS = 300;
/** Linux answers only one prompt in half a second, and a lease of the fast path lasts as long. */
const PAUSES_AFTER_PROMPTS_MS = [600, 600, 3000, 0];
/** Asking for the entries would load the module on a node that does without it. */
const CONNTRACK_COUNT = '/proc/sys/net/netfilter/nf_conntrack_count';

export interface ResetsOptions {
  readonly desired: DesiredState;
  readonly cache: MapCache;
  readonly datapath: Pick<Datapath, 'tables' | 'loaded' | 'queue'>;
  readonly registry: Registry;
  /** Otherwise the connections are kube-proxy's. */
  readonly isActive: () => boolean;
}

export class Resets {
  readonly #options: ResetsOptions;
  readonly #count: Counter;
  readonly #pending = new Map<string, Removal & { readonly dueAt: number }>();
  #isRunning = false;

  /** Make it before the first sync, which overwrites what an earlier agent had in the tables. */
  constructor(options: ResetsOptions) {
    const { desired, registry } = (this.#options = options);
    this.#count = new Counter({
      name: 'holdfast_connections_reset_total',
      help: 'TCP connections that were reset because their backend left its Service',
      registers: [registry],
    });
    const noteAll = (): void => {
      for (const { key } of desired.store.services.values()) this.#note(key);
    };
    desired.on('service', (key) => this.#note(key)).on('all', noteAll);
    noteAll();
  }

  #note(key: ObjectKey): void {
    for (const each of this.#stillInTables(key)) {
      const name = nameOfRemoval(each);
      const dueAt = this.#pending.get(name)?.dueAt ?? performance.now() + GRACE_MS;
      this.#pending.set(name, { ...each, dueAt });
    }
    if (this.#pending.size > 0 && !this.#isRunning) void this.#run();
  }

  #stillInTables(key: ObjectKey): Removal[] {
    const { desired, cache } = this.#options;
    const service = desired.service(key);
    // A snapshot is older than the connections.
    if (!asksForResets(service) || desired.store.completeness !== 'complete') return [];
    return removalsOf(service, desired.store.slicesOf(key), cache);
  }

  async #run(): Promise<void> {
    this.#isRunning = true;
    while (this.#pending.size > 0) {
      await sleep(GRACE_MS / 3, undefined, { ref: false });
      await this.#reset(this.#takeDue()).catch((err: unknown) => {
        log.warn({ err }, 'Could not reset the connections of removed backends');
      });
    }
    this.#isRunning = false;
  }

  /** A removal waits until it has been written, or its clients would come straight back. */
  #takeDue(): Removal[] {
    const { desired } = this.#options;
    const due = [...this.#pending.values()].filter(({ dueAt }) => dueAt <= performance.now());
    return [...new Set(due.map(({ service }) => service))].flatMap((key) => {
      const unwritten = new Set(this.#stillInTables(key).map(nameOfRemoval));
      const written = due.filter(
        (each) => each.service === key && !unwritten.has(nameOfRemoval(each)),
      );
      for (const each of written) this.#pending.delete(nameOfRemoval(each));
      const listed = addressesIn(desired.store.slicesOf(key));
      return asksForResets(desired.service(key))
        ? written.filter(({ address }) => !listed.has(address))
        : [];
    });
  }

  async #reset(removals: readonly Removal[]): Promise<void> {
    const { cache, datapath, isActive } = this.#options;
    if (removals.length === 0) return;
    // The queue keeps the flow table from being replaced or handed back meanwhile.
    await datapath.queue.run(async () => {
      if (!isActive()) return;
      const flows = await cutFlows(removals, datapath);
      const entries = existsSync(CONNTRACK_COUNT)
        ? await cutEntries(removals, cache, datapath.tables)
        : [];
      const connections = flows.length + entries.length;
      if (connections === 0) return;
      this.#count.inc(connections);
      const services = [...new Set(removals.map(({ service }) => service))];
      log.info({ services, connections }, 'Resetting the connections of removed backends');
      prompt(flows, entries).catch((err: unknown) => {
        log.warn({ err }, 'Could not prompt the clients of removed backends');
      });
    });
  }
}

/**
 * Makes clients that only wait send something. A SYN-ACK draws an ACK whatever its numbers are
 * (RFC 5961), and passes the connection tracking of the machines on its way.
 */
async function prompt(flows: readonly Tuple[], entries: readonly Tuple[]): Promise<void> {
  for (const pause of PAUSES_AFTER_PROMPTS_MS) {
    await inTurns([...flows, ...stillWaiting(entries)], (each) => sendSegment(each, 'SYN-ACK', 0));
    await sleep(pause, undefined, { ref: false });
  }
}
