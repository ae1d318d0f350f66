import { EventEmitter } from 'node:events';
import { messageOf } from '../../errors.ts';
import { type Clock, jitter, sleep } from '../clock.ts';
import type { ObjectKey } from '../objects.ts';
import { isRefusal, needsRelist, Refusal } from './failures.ts';
import type { Mirror } from './mirror.ts';
import type { ListFrom, ListWatch, WatchEvent } from './resource-api.ts';

type Step =
  | { readonly do: 'list'; readonly source: ListFrom }
  /** A watch from a version that the server has not reached gets no error, only silence. */
  | { readonly do: 'check-version' }
  | { readonly do: 'watch' };

interface ReflectorEvents {
  listed: [];
  /** The watch carries on after an interruption, without a new list. */
  resumed: [];
  changed: [key: ObjectKey];
  /** The server has just shown that what it sends on this connection arrives. */
  heard: [];
  failed: [message: string];
}

const LIST_LATEST: Step = { do: 'list', source: { from: 'latest', paged: true } };
const FIRST_RETRY_MS = 100;
/** Low enough to catch up within 5 s of a server's return. */
export const MAX_RETRY_MS = 2000;
/** After a failure, one short watch shows quickly whether watches work again. */
const TRIAL_WATCH_SECONDS = 1;
const MIN_WATCH_MS = 900;

/** Keeps a mirror equal to one resource of the API: lists, then watches, for ever. */
export class Reflector extends EventEmitter<ReflectorEvents> {
  readonly #api: ListWatch;
  readonly #mirror: Mirror;
  readonly #clock: Clock;
  readonly #watchSeconds: () => number;
  #step: Step = { do: 'list', source: { from: 'cache' } };
  #attempt = new AbortController();
  #version = '';
  #retryMs = FIRST_RETRY_MS;
  #listedAt = 0;
  #currentAt: number | undefined;
  #failure: string | undefined;

  constructor(api: ListWatch, mirror: Mirror, clock: Clock, watchSeconds: () => number) {
    super();
    this.#api = api;
    this.#mirror = mirror;
    this.#clock = clock;
    this.#watchSeconds = watchSeconds;
  }

  /** When the mirror was last known to be right; undefined before the first list. */
  get currentAt(): number | undefined {
    return this.#currentAt;
  }

  /** Why the mirror may be falling behind. */
  get failure(): string | undefined {
    return this.#failure;
  }

  get watching(): boolean {
    return this.#step.do === 'watch';
  }

  async run(stop: AbortSignal): Promise<void> {
    stop.addEventListener('abort', () => this.#attempt.abort());
    while (!stop.aborted) {
      const { signal } = (this.#attempt = new AbortController());
      try {
        await this.#take(this.#step, signal);
      } catch (error) {
        if (!signal.aborted) await this.#recover(error, signal);
      }
    }
  }

  /** Drops the watch and starts again from a list of the latest state. */
  relist(): void {
    this.#step = LIST_LATEST;
    this.#attempt.abort();
  }

  /** Another watch on the same connection was heard, so this one's silence means no change. */
  vouch(): void {
    if (this.watching && this.#failure === undefined) this.#currentAt = this.#clock.now();
  }

  async #take(step: Step, signal: AbortSignal): Promise<void> {
    switch (step.do) {
      case 'list':
        return this.#list(step.source, signal);
      case 'check-version':
        return this.#checkVersion(signal);
      case 'watch':
        return this.#watch(signal);
    }
  }

  async #list(source: ListFrom, signal: AbortSignal): Promise<void> {
    const draft = this.#mirror.draft();
    this.#version = await this.#api.list(source, draft.add, signal);
    draft.commit();
    this.#step = { do: 'watch' };
    this.#listedAt = this.#clock.now();
    this.#confirm();
    this.emit('listed');
  }

  async #checkVersion(signal: AbortSignal): Promise<void> {
    const latest = await this.#api.latestVersion(signal);
    // Versions that are not numbers cannot be compared, and then only a list is safe.
    if (Number(latest) >= Number(this.#version)) {
      this.#step = { do: 'watch' };
      this.emit('resumed');
    } else {
      this.#step = LIST_LATEST;
      this.#fail(`the cluster's storage went back from version ${this.#version} to ${latest}`);
    }
  }

  async #watch(signal: AbortSignal): Promise<void> {
    const seconds = this.#failure === undefined ? this.#watchSeconds() : TRIAL_WATCH_SECONDS;
    const startedAt = this.#clock.now();
    const lasted = (ms: number): boolean => this.#clock.now() - startedAt >= ms;
    await this.#api.watch(this.#version, seconds, (event) => this.#apply(event), signal);
    if (!lasted(MIN_WATCH_MS)) throw new Error('the watch was closed at once');
    // An earlier end may be a proxy's doing, and then it proves nothing.
    if (lasted(MIN_WATCH_MS * seconds)) this.#hear();
    this.#retryMs = FIRST_RETRY_MS;
  }

  #apply({ type, object, version }: WatchEvent): void {
    if (type === 'DELETED') this.emit('changed', this.#mirror.delete(object));
    else if (type !== 'BOOKMARK') this.emit('changed', this.#mirror.put(object));
    this.#version = version;
    this.#hear();
  }

  #hear(): void {
    this.#confirm();
    this.emit('heard');
  }

  #confirm(): void {
    this.#currentAt = this.#clock.now();
    this.#failure = undefined;
  }

  #fail(message: string): void {
    this.#failure = message;
    this.emit('failed', message);
  }

  async #recover(error: unknown, signal: AbortSignal): Promise<void> {
    // An expired watch is routine, unless lists keep expiring before they are of any use.
    const listPaidOff = this.#clock.now() - this.#listedAt > MAX_RETRY_MS;
    const isRoutine = this.watching && isRefusal(error, 410) && listPaidOff;
    this.#step = stepAfter(error, this.#step, this.#version);
    if (isRoutine) return;

    this.#fail(messageOf(error));
    const askedMs = error instanceof Refusal ? error.retryAfterMs : 0;
    const waitMs =
      askedMs > 0 ? askedMs + jitter(this.#clock, askedMs / 2) : jitter(this.#clock, this.#retryMs);
    this.#retryMs = Math.min(2 * this.#retryMs, MAX_RETRY_MS);
    await sleep(this.#clock, waitMs, signal);
  }
}

function stepAfter(error: unknown, step: Step, version: string): Step {
  if (step.do === 'list') {
    if (!needsRelist(error)) return step;
    // Pages that expired once would expire again.
    return { do: 'list', source: { from: 'latest', paged: step.source.from !== 'latest' } };
  }
  if (isRefusal(error, 410)) return { do: 'list', source: { from: 'not-older-than', version } };
  if (needsRelist(error)) return LIST_LATEST;
  return isRefusal(error, 429) ? step : { do: 'check-version' };
}
