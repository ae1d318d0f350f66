import type { Table } from './plan/entries.ts';
import { log } from '../log.ts';
import type { Conflict } from '../model/claims.ts';
import { MAX_SCHEDULED_BACKENDS } from '../model/schedule.ts';
import type { EndpointSlice, ObjectKey, Service } from '../kube/objects.ts';
import type { Source } from '../kube/source.ts';

const MESSAGES = {
  BadAnnotation: 'Using the default in place of a bad annotation',
  EndpointsLeftOut: 'A Service has more endpoints than its schedule has room for',
  FrontendConflict: 'Another Service has a better claim to a frontend',
  ServiceDoesNotFit: 'A Service does not fit in the tables',
  ServiceNotProgrammed: 'A Service could not be written to the kernel',
} as const;

export type Reason = keyof typeof MESSAGES;
export const REASONS = Object.keys(MESSAGES) as Reason[];

/** Why a Service is not served as it asks to be. */
export interface Notice {
  readonly reason: Reason;
  readonly note: string;
}

const CONFLICTS_NAMED = 3;

export function conflictNotice(lost: readonly Conflict[]): Notice {
  const named = lost
    .slice(0, CONFLICTS_NAMED)
    .map(({ destination, winner }) => `${destination} goes to ${winner}`);
  if (lost.length > named.length) named.push(`and ${lost.length - named.length} more`);
  return { reason: 'FrontendConflict', note: named.join(', ') };
}

export function doesNotFitNotice(table: Table, limit: number): Notice {
  return {
    reason: 'ServiceDoesNotFit',
    note:
      `the ${table} table would pass its limit of ${limit} entries, so the Service keeps only ` +
      'the room it had. Raise --max-table-entries, or give it fewer ports or endpoints',
  };
}

export const LEFT_OUT_NOTICE: Notice = {
  reason: 'EndpointsLeftOut',
  note:
    `weights and hashing reach only ${MAX_SCHEDULED_BACKENDS} endpoints of a port, and the rest ` +
    'get no traffic. Use equal weights with random, round-robin or least-connection',
};

/** Slices may be many, so they share one. */
export function annotationNotices(
  service: Service | undefined,
  slices: readonly EndpointSlice[],
): Notice[] {
  if (!service) return [];
  const notes = [...(service.badAnnotations ?? [])];
  const [first, ...others] = slices
    .filter(({ badAnnotations }) => badAnnotations)
    .sort((a, b) => (a.key < b.key ? -1 : 1));
  if (first) {
    const more = others.length > 0 ? ` (and in ${others.length} more)` : '';
    notes.push(`in EndpointSlice ${first.key}${more}, ${String(first.badAnnotations)}`);
  }
  return notes.map((note) => ({ reason: 'BadAnnotation', note: `${note}; using the default` }));
}

/** The standing notices of each Service. Each is logged and sent as an Event once, when it appears. */
export class Notices {
  readonly #byService = new Map<ObjectKey, readonly Notice[]>();
  readonly #report: Source['report'];

  constructor(report: Source['report']) {
    this.#report = report;
  }

  /** How many Services have any. */
  get size(): number {
    return this.#byService.size;
  }

  of(service: ObjectKey): readonly Notice[] {
    return this.#byService.get(service) ?? [];
  }

  servicesWith(reason: Reason): ObjectKey[] {
    return [...this.#byService.keys()].filter((service) =>
      this.of(service).some((notice) => notice.reason === reason),
    );
  }

  set(service: ObjectKey, notices: readonly Notice[]): void {
    const before = this.of(service);
    for (const { reason, note } of notices) {
      if (before.some((known) => known.reason === reason && known.note === note)) continue;
      log.warn({ service, reason: note }, MESSAGES[reason]);
      this.#report({ type: 'Warning', reason, note, service });
    }
    if (notices.length > 0) this.#byService.set(service, notices);
    else if (this.#byService.delete(service))
      log.info({ service }, 'The warning no longer applies');
  }
}
