import { setTimeout as sleep } from 'node:timers/promises';
import { isProbe } from '../../model/probe-ports.ts';
import { addon } from '../bpf/addon.ts';
import { PinnedDatapath } from '../loader/pinned.ts';
import { nameOf } from '../maps/codec.ts';
import { Outcome, traceEventCodec } from '../maps/layout.gen.ts';
import { type Conversation, conversationOf, matches, type TrafficFilter } from './conversation.ts';
import { countOf } from './counters.ts';
import { Names } from './names.ts';

/** Tracing ends by itself this long after any reader last looked, so a dead one costs nothing. */
const LEASE_NS = 5_000_000_000n;
/** A reader that leaves cuts the lease to this, which gives any other the time to renew it. */
const LAST_LEASE_NS = 1_000_000_000n;
const POLL_MS = 20;

export interface TraceRow extends Conversation {
  readonly time: Date;
  /** Such as `flow-opened`. That of a drop begins with `drop-`. */
  readonly outcome: string;
}

export interface TraceFilter extends TrafficFilter {
  readonly onlyDrops?: boolean | undefined;
}

export interface TraceBatch {
  readonly events: readonly TraceRow[];
  /** Events that came faster than they were read, whether or not they would have passed the filter. */
  readonly lost: number;
  /** How long tracing was off, because no reader renewed the lease in time. */
  readonly pausedSeconds: number;
}

/**
 * Runs until `signal` aborts. The first batch is empty, and says that
 * tracing is on. Any number of readers can run at once, and each gets every event.
 */
export async function* readTrace(
  bpfRoot: string,
  filter: TraceFilter,
  signal: AbortSignal,
): AsyncGenerator<TraceBatch> {
  const pinned = new PinnedDatapath(bpfRoot);
  try {
    yield* follow(pinned, filter, signal);
  } finally {
    pinned.close();
  }
}

async function* follow(
  pinned: PinnedDatapath,
  filter: TraceFilter,
  signal: AbortSignal,
): AsyncGenerator<TraceBatch> {
  const { tables } = pinned;
  const names = new Names(tables);
  const { fd } = pinned.map('trace_events');
  const ring = addon.ringOpen(fd, addon.mapInfo(fd).maxEntries, traceEventCodec.size);
  /** Returns how many seconds ago the old lease ran out, if it has. */
  const renewLease = (length: bigint): number => {
    const now = process.hrtime.bigint();
    const lapse = now - (tables.trace_until.get(0)?.at ?? now);
    tables.trace_until.set(0, { at: now + length });
    return Math.max(0, Number(lapse) / 1e9);
  };

  try {
    let refusedSoFar = countOf(tables, Outcome.TRACE_LOST);
    renewLease(LEASE_NS);
    yield { events: [], lost: 0, pausedSeconds: 0 };

    do {
      await sleep(POLL_MS);
      const pausedSeconds = renewLease(LEASE_NS);
      const { records, missed } = ring.drain();
      const events = decode(records, names, filter);
      const refused = countOf(tables, Outcome.TRACE_LOST) - refusedSoFar;
      refusedSoFar += refused;
      const lost = refused + missed;
      if (events.length > 0 || lost > 0 || pausedSeconds > 0) yield { events, lost, pausedSeconds };
    } while (!signal.aborted);
  } finally {
    ring.close();
    renewLease(LAST_LEASE_NS);
  }
}

function decode(records: Buffer, names: Names, filter: TraceFilter): TraceRow[] {
  const bootTimeMs = Date.now() - Number(process.hrtime.bigint()) / 1e6;
  const rows = [];
  for (let offset = 0; offset < records.length; offset += traceEventCodec.size) {
    const { at, id, tuple, backend, outcome } = traceEventCodec.read(records, offset);
    const row = {
      time: new Date(bootTimeMs + Number(at) / 1e6),
      outcome: nameOf(Outcome, outcome),
      ...conversationOf(tuple, backend, names.of(id)),
    };
    if (isProbe(id) || (filter.onlyDrops && !row.outcome.startsWith('drop-'))) continue;
    if (matches(filter, row)) rows.push(row);
  }
  return rows;
}
