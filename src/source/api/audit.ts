import { type Clock, sleep } from '../clock.ts';
import type { ObjectKey } from '../objects.ts';
import type { Mirror } from './mirror.ts';
import { auditPeriodMs, auditSpreadMs } from './pace.ts';
import type { Reflector } from './reflector.ts';
import type { ListWatch } from './resource-api.ts';

/** How long an event that is merely late has to arrive before it counts as lost. */
export const LATE_EVENT_MS = 1000;
const MIN_RETRY_MS = 5000;

export interface AuditParts {
  readonly api: ListWatch;
  readonly mirror: Mirror;
  readonly reflector: Reflector;
  readonly clock: Clock;
  readonly nodes: () => number;
  /** Called for each audit that finishes, with the keys that it found wrong. */
  readonly onResult: (wrong: readonly ObjectKey[]) => void;
}

/**
 * Now and then compares the mirror with a list, while the watch goes on. That finds what no
 * protocol rule can: an event that never came, or a restored storage whose versions have caught
 * up with ours. The second is likeliest after an interruption, so one brings the audit forward.
 */
export async function auditForever(parts: AuditParts, stop: AbortSignal): Promise<void> {
  const { mirror, reflector, clock, nodes } = parts;
  const spreadMs = (): number => auditSpreadMs(nodes(), mirror.size);
  const periodMs = (): number => auditPeriodMs(nodes(), mirror.size) * (0.5 + clock.random());
  let wake = new AbortController();
  let dueAt = Infinity;
  const setDue = (time: number): void => {
    dueAt = time;
    wake.abort();
  };
  reflector.on('listed', () => setDue(clock.now() + periodMs()));
  reflector.on('resumed', () =>
    setDue(Math.min(dueAt, clock.now() + 2 * spreadMs() * clock.random())),
  );
  stop.addEventListener('abort', () => wake.abort());

  while (!stop.aborted) {
    wake = new AbortController();
    if (clock.now() < dueAt) {
      await sleep(clock, Math.min(dueAt - clock.now(), periodMs()), wake.signal);
      continue;
    }
    dueAt = Infinity;
    const wrong = reflector.watching ? await audit(parts, stop) : undefined;
    dueAt = Math.min(dueAt, clock.now() + (wrong ? periodMs() : MIN_RETRY_MS + spreadMs()));
    if (wrong) parts.onResult(wrong);
    // A list is right whatever the order of events, which patching single objects would not be.
    if (wrong?.length) reflector.relist();
  }
}

/** Undefined if the audit was disturbed and proves nothing. */
async function audit(parts: AuditParts, stop: AbortSignal): Promise<ObjectKey[] | undefined> {
  const { api, mirror, reflector, clock } = parts;
  const changed = new Set<ObjectKey>();
  const disturbance = new AbortController();
  const note = (key: ObjectKey): unknown => changed.add(key);
  const giveUp = (): void => disturbance.abort();
  reflector.on('changed', note).on('failed', giveUp).on('listed', giveUp);
  stop.addEventListener('abort', giveUp);
  try {
    const draft = mirror.draft();
    await api.list({ from: 'cache' }, draft.add, disturbance.signal);
    const suspects = draft.differences().filter((key) => !changed.has(key));
    if (suspects.length > 0) await sleep(clock, LATE_EVENT_MS, disturbance.signal);
    if (disturbance.signal.aborted || !reflector.watching) return undefined;
    return suspects.filter((key) => !changed.has(key));
  } catch {
    return undefined; // If the server is in trouble, the reflector says so.
  } finally {
    reflector.off('changed', note).off('failed', giveUp).off('listed', giveUp);
    stop.removeEventListener('abort', giveUp);
  }
}
