import { closeSync, mkdirSync, openSync } from 'node:fs';
import { setTimeout as sleep } from 'node:timers/promises';
import { HoldfastError } from '../../errors.ts';
import { isProbe } from '../../model/probe-ports.ts';
import { addon } from '../bpf/addon.ts';
import { PinnedDatapath } from '../loader/pinned.ts';
import { nameOf } from '../maps/codec.ts';
import { Outcome, traceEventCodec } from '../maps/layout.gen.ts';
import { type Conversation, conversationOf, matches, type TrafficFilter } from './conversation.ts';
import { countOf } from './counters.ts';
import { Names } from './names.ts';

/** Tracing ends by itself this long after the reader last looked, so a dead one costs nothing. */
const LEASE_NS = 5_000_000_000n;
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
  /** Events that found the ring buffer full, whether or not they would have passed the filter. */
  readonly lost: number;
  /** How long tracing was off, because the reader was too slow to renew its lease. */
  readonly pausedSeconds: number;
}

/** Runs until `signal` aborts. The first batch is empty, and says that tracing is on. */
export async function* readTrace(
  bpfRoot: string,
  filter: TraceFilter,
  signal: AbortSignal,
): AsyncGenerator<TraceBatch> {
  const pinned = new PinnedDatapath(bpfRoot);
  const lock = becomeTheReader(pinned.folder.traceLock);
  try {
    yield* follow(pinned, filter, signal);
  } finally {
    pinned.close();
    closeSync(lock);
  }
}

/** A ring buffer hands each event to one reader only. */
function becomeTheReader(path: string): number {
  mkdirSync(path, { recursive: true });
  const lock = openSync(path, 'r');
  if (addon.tryLock(lock)) return lock;
  closeSync(lock);
  throw new HoldfastError('conflict', 'another trace is running on this node. End it first.');
}

async function* follow(
  pinned: PinnedDatapath,
  filter: TraceFilter,
  signal: AbortSignal,
): AsyncGenerator<TraceBatch> {
  const { tables } = pinned;
  const names = new Names(tables);
  const ring = addon.ringOpen(pinned.map('trace_events').fd);
  const renewLease = (): bigint => {
    const at = process.hrtime.bigint() + LEASE_NS;
    tables.trace_until.set(0, { at });
    return at;
  };

  try {
    ring.drain(); // What an earlier reader left.
    let lostSoFar = countOf(tables, Outcome.TRACE_LOST);
    let leaseEnd = renewLease();
    yield { events: [], lost: 0, pausedSeconds: 0 };

    while (!signal.aborted) {
      await sleep(POLL_MS);
      const pausedSeconds = Math.max(0, Number(process.hrtime.bigint() - leaseEnd) / 1e9);
      leaseEnd = renewLease();
      const events = decode(ring.drain(), names, filter);
      const lost = countOf(tables, Outcome.TRACE_LOST) - lostSoFar;
      lostSoFar += lost;
      if (events.length > 0 || lost > 0 || pausedSeconds > 0) yield { events, lost, pausedSeconds };
    }
  } finally {
    ring.close();
    tables.trace_until.set(0, { at: 0n });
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
