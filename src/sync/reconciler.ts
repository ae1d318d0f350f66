import { EventEmitter } from 'node:events';
import { setImmediate as nextTurn } from 'node:timers/promises';
import { estimateFor } from './plan/capacity.ts';
import { TABLES } from './plan/entries.ts';
import { messageOf } from '../errors.ts';
import { log } from '../log.ts';
import { PROBE_SERVICE } from '../model/probe-ports.ts';
import type { ObjectKey } from '../kube/objects.ts';
import type { Source } from '../kube/source.ts';
import { type Draft, Ownership, type OwnershipOptions, type Subject } from './ownership.ts';
import {
  annotationNotices,
  conflictNotice,
  doesNotFitNotice,
  LEFT_OUT_NOTICE,
  type Notice,
  Notices,
} from './notices.ts';
import { Programmer } from './programmer.ts';
import type { ServiceTables } from './writers/tables.ts';

/** Time spent modelling before a draft is written and the event loop gets a turn. */
const SLICE_MS = 4;
const RETRY_MS = 1000;

export interface ReconcilerOptions extends OwnershipOptions {
  readonly tables: ServiceTables;
  /** Whether old data may be programmed: only into a datapath that was found empty. */
  readonly acceptsSnapshot: boolean;
  readonly report: Source['report'];
  /** Called as a sync starts. Its result is called if all of the sync reaches the kernel. */
  readonly syncStarted: (scope: 'full' | 'partial') => () => void;
}

interface ReconcilerEvents {
  /** The kernel now holds this Service's current state, or its absence. */
  programmed: [service: ObjectKey];
  /** A sync has ended. */
  synced: [];
}

/** Keeps the Service tables equal to the store, at a cost that follows what has changed. */
export class Reconciler extends EventEmitter<ReconcilerEvents> {
  readonly ownership: Ownership;
  readonly notices: Notices;
  readonly programmer: Programmer;
  readonly #options: ReconcilerOptions;
  /** Services whose claims on frontends are out of date. Nothing is drafted until there are none. */
  readonly #unclaimed = new Set<ObjectKey>();
  #dirty = new Set<Subject>();
  #due: 'nothing' | 'partial' | 'full' = 'full';
  #state: 'idle' | 'syncing' | 'stopped' = 'idle';
  #hasSynced = false;
  #retry: NodeJS.Timeout | undefined;

  constructor(options: ReconcilerOptions) {
    super();
    // Each client of the API that watches is a listener.
    this.setMaxListeners(0);
    this.#options = options;
    this.ownership = new Ownership(options);
    this.notices = new Notices(options.report);
    this.programmer = new Programmer(options.tables, options.cache);

    const { store } = options;
    for (const { key } of store.services.values()) this.#unclaimed.add(key);
    store.on('service', (key, kind) => {
      if (kind === 'Service') this.#unclaimed.add(key);
      this.revisit(key);
    });
    store.on('completeness', () => this.revisitAll());
    this.#wake();
  }

  /** Whether every Service has been programmed once since the agent started. */
  get hasSynced(): boolean {
    return this.#hasSynced;
  }

  get isSyncing(): boolean {
    return this.#state === 'syncing';
  }

  /** Whether the store can be trusted to change the kernel. */
  get mayWrite(): boolean {
    const { store, acceptsSnapshot } = this.#options;
    if (this.#state === 'stopped') return false;
    return (
      store.completeness === 'complete' || (store.completeness === 'snapshot' && acceptsSnapshot)
    );
  }

  revisit(subject: Subject): void {
    this.#dirty.add(subject);
    if (this.#due === 'nothing') this.#due = 'partial';
    this.#wake();
  }

  revisitAll(): void {
    this.#due = 'full';
    this.#wake();
  }

  /** For readers of the claims, which otherwise lag while nothing may be written. */
  catchUpOnClaims(): void {
    while (!this.#updateClaims());
  }

  stop(): void {
    this.#state = 'stopped';
    clearTimeout(this.#retry);
  }

  #wake(): void {
    if (this.#state !== 'idle' || !this.mayWrite) return;
    this.#state = 'syncing';
    void this.#run();
  }

  async #run(): Promise<void> {
    do {
      // Not a delay: it only lets the events that have already arrived share a plan.
      await nextTurn();
      if (this.mayWrite) await this.#sync();
    } while (this.mayWrite && this.#due !== 'nothing');
    if (this.#state === 'syncing') this.#state = 'idle';
  }

  async #sync(): Promise<void> {
    const { store, cache, limit, builtIn, syncStarted } = this.#options;
    const scope = this.#due === 'full' ? 'full' : 'partial';
    const finished = syncStarted(scope);
    const usedBefore = { ...cache.used };
    const changed = this.#dirty;
    this.#dirty = new Set();
    this.#due = 'nothing';

    if (scope === 'full') {
      for (const { service } of builtIn) changed.add(service);
      for (const { key } of store.services.values()) changed.add(key);
      await this.programmer.reserve(estimateFor(store, limit)).catch((err: unknown) => {
        log.warn({ err }, 'Could not grow the tables ahead of need');
      });
    }
    let outcome = await this.#work(changed);
    if (scope === 'full' && outcome !== 'interrupted') {
      // Only now is it known which of the ports found in the kernel belong to no Service.
      const orphans = [...cache.ids()].filter((id) => this.ownership.ownerOf(id) === undefined);
      const swept = await this.#work(new Set(orphans));
      if (swept !== 'done') outcome = swept;
    }
    if (outcome === 'interrupted') {
      for (const subject of changed) this.#dirty.add(subject);
      this.revisitAll();
      return;
    }

    this.#hasSynced = true;
    if (outcome === 'done') finished();
    if (outcome === 'failed' || TABLES.some((table) => cache.used[table] < usedBefore[table])) {
      this.#retryLater();
    }
    this.emit('synced');
  }

  /** Empties `backlog` in slices. Each also takes what has changed since, which should not wait. */
  async #work(backlog: Set<Subject>): Promise<'done' | 'failed' | 'interrupted'> {
    let outcome: 'done' | 'failed' = 'done';
    for (let first = true; backlog.size > 0; first = false) {
      if (!first) await nextTurn();
      if (!this.mayWrite) return 'interrupted';
      if (!this.#updateClaims()) continue;

      const draft = this.ownership.newDraft();
      for (const queue of [this.#dirty, backlog]) {
        drain(queue, (subject) => this.ownership.add(draft, subject));
      }
      if (!(await this.#program(draft))) outcome = 'failed';
    }
    return outcome;
  }

  #updateClaims(): boolean {
    drain(this.#unclaimed, (key) => {
      const rivals = this.ownership.claims.update(key, this.#options.store.services.get(key));
      for (const rival of rivals) this.revisit(rival);
    });
    return this.#unclaimed.size === 0;
  }

  /** If a draft fails, its subjects are tried one by one, so that none is held up by another. */
  async #program(draft: Draft, alone = false): Promise<boolean> {
    try {
      await this.programmer.apply(draft.changes);
    } catch (error) {
      if (!alone && draft.subjects.size > 1) return this.#programEach(draft.subjects);
      for (const subject of draft.subjects) this.#failed(subject, error);
      return false;
    }
    for (const subject of draft.subjects) {
      if (typeof subject !== 'string') continue;
      this.notices.set(subject, this.#noticesFor(subject, draft));
      if (this.ownership.hasPorts(subject) && subject !== PROBE_SERVICE)
        this.emit('programmed', subject);
    }
    this.ownership.settle(draft);
    return true;
  }

  async #programEach(subjects: Iterable<Subject>): Promise<boolean> {
    let succeeded = true;
    for (const subject of subjects) {
      do await nextTurn();
      while (!this.#updateClaims());
      if (!this.mayWrite) {
        this.revisit(subject);
        continue;
      }
      const draft = this.ownership.newDraft();
      this.ownership.add(draft, subject);
      if (!(await this.#program(draft, true))) succeeded = false;
    }
    return succeeded;
  }

  #noticesFor(service: ObjectKey, draft: Draft): Notice[] {
    const { store } = this.#options;
    const lost = this.ownership.claims.lostBy(service);
    const full = draft.refused.get(service);
    return [
      ...annotationNotices(store.services.get(service), store.slicesOf(service)),
      ...(draft.crowded.has(service) ? [LEFT_OUT_NOTICE] : []),
      ...(lost.length > 0 ? [conflictNotice(lost)] : []),
      ...(full ? [doesNotFitNotice(full, this.#options.limit)] : []),
    ];
  }

  #failed(subject: Subject, err: unknown): void {
    if (typeof subject === 'string') {
      this.notices.set(subject, [{ reason: 'ServiceNotProgrammed', note: messageOf(err) }]);
    } else {
      log.warn({ err }, 'Could not remove entries that belong to no Service');
      setTimeout(() => this.revisit(subject), RETRY_MS).unref();
    }
  }

  #retryLater(): void {
    this.#retry ??= setTimeout(() => {
      this.#retry = undefined;
      for (const reason of ['ServiceNotProgrammed', 'ServiceDoesNotFit'] as const) {
        for (const service of this.notices.servicesWith(reason)) this.revisit(service);
      }
    }, RETRY_MS).unref();
  }
}

/** Takes items from the front of a queue for one slice of time. */
function drain<T>(queue: Set<T>, take: (item: T) => void): void {
  const deadline = performance.now() + SLICE_MS;
  for (const item of queue) {
    queue.delete(item);
    take(item);
    if (performance.now() > deadline) return;
  }
}
