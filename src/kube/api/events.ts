import { randomBytes } from 'node:crypto';
import { messageOf } from '../../errors.ts';
import { jitter, sleep } from '../clock.ts';
import type { SourceContext } from '../context.ts';
import type { ClusterEvent } from '../source.ts';
import type { ApiClient } from './client.ts';
import { StatusError } from './errors.ts';
import { AdaptiveTimeout } from './adaptive-timeout.ts';
import { RateLimit } from './rate-limit.ts';

export const EVENT_BURST = 5;
const EVENTS_PER_SECOND = 0.2;
const MAX_QUEUED = 100;
/** An Event lives for an hour by default, so a lasting problem stays on show. */
export const REPEAT_AFTER_MS = 30 * 60_000;
const ATTEMPTS = 5;
const RETRY_MS = 10_000;
const MAX_NOTE_BYTES = 1024;

type Context = Pick<SourceContext, 'clock' | 'log' | 'store' | 'nodeName'>;

/** Sends Events one at a time, few and without repeats: every node may have the same to say. */
export class EventSender {
  readonly #client: Pick<ApiClient, 'request'>;
  readonly #context: Context;
  readonly #stop: AbortSignal;
  readonly #rateLimit: RateLimit;
  readonly #timeout = new AdaptiveTimeout(30_000, 60_000);
  /** Oldest first. The rate limit and the queue's length bound its size. */
  readonly #acceptedAt = new Map<string, number>();
  #queued = 0;
  #queue = Promise.resolve();

  constructor(client: Pick<ApiClient, 'request'>, context: Context, stop: AbortSignal) {
    this.#client = client;
    this.#context = context;
    this.#stop = stop;
    this.#rateLimit = new RateLimit(context.clock, EVENTS_PER_SECOND, EVENT_BURST);
  }

  report(event: ClusterEvent): void {
    const now = this.#context.clock.now();
    for (const [old, time] of this.#acceptedAt) {
      if (now - time < REPEAT_AFTER_MS) break;
      this.#acceptedAt.delete(old);
    }
    const identity = JSON.stringify([event.service, event.reason, event.note]);
    if (this.#acceptedAt.has(identity) || this.#queued >= MAX_QUEUED) return;
    this.#acceptedAt.set(identity, now);
    this.#queued++;
    const body = eventBody(event, this.#context);
    this.#queue = this.#queue.then(() => this.#send(body)).finally(() => this.#queued--);
  }

  async #send(body: EventBody): Promise<void> {
    const { clock, log } = this.#context;
    const path = `/apis/events.k8s.io/v1/namespaces/${body.metadata.namespace}/events`;
    await this.#rateLimit.take(this.#stop);
    for (let attempt = 1; !this.#stop.aborted; attempt++) {
      try {
        await this.#client.request({
          path,
          body,
          timeout: this.#timeout,
          signal: this.#stop,
        });
        return;
      } catch (error) {
        const isFinal = error instanceof StatusError && [400, 404, 409, 422].includes(error.code);
        if (isFinal || attempt === ATTEMPTS) {
          log.info({ reason: body.reason, cause: messageOf(error) }, 'Dropped an Event');
          return;
        }
        await sleep(clock, jitter(clock, attempt * RETRY_MS), this.#stop);
      }
    }
  }
}

interface EventBody extends Record<string, unknown> {
  readonly metadata: { readonly namespace: string; readonly name: string };
}

function eventBody({ type, reason, note, service }: ClusterEvent, context: Context): EventBody {
  const { nodeName, store } = context;
  const [namespace = 'default', name = nodeName] = service?.split('/') ?? [];
  const noteBytes = new Uint8Array(MAX_NOTE_BYTES);
  return {
    apiVersion: 'events.k8s.io/v1',
    kind: 'Event',
    metadata: { namespace, name: `holdfast.${randomBytes(8).toString('hex')}` },
    // The API wants exactly six decimals.
    eventTime: new Date().toISOString().replace('Z', '000Z'),
    reportingController: 'holdfast',
    reportingInstance: `holdfast-${nodeName}`.slice(0, 128),
    action: reason,
    reason,
    type,
    note: note.slice(0, new TextEncoder().encodeInto(note, noteBytes).read),
    // `kubectl describe` finds a Node's Events by its name in place of a UID.
    regarding: service
      ? {
          apiVersion: 'v1',
          kind: 'Service',
          namespace,
          name,
          uid: store.services.get(service)?.uid,
        }
      : { kind: 'Node', name, uid: name },
  };
}
