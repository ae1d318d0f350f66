// How often to ask, given the cluster's size. Every node works this out alike, so the load on the
// API servers has a ceiling: small clusters get quick answers and large ones a light load.

const HEARTBEATS_PER_SECOND = 50;
const MIN_HEARTBEAT_SECONDS = 3;
const MAX_HEARTBEAT_SECONDS = 30;
const STALE_MARGIN_MS = 10_000;

const AUDITED_OBJECTS_PER_SECOND = 10_000;
/** What a request counts for by itself, so that small lists are not audited all the time. */
const REQUEST_IN_OBJECTS = 1000;
const MIN_AUDIT_MS = 30_000;
/** Keeps a node's own share of the work small when the cluster has many objects and few nodes. */
const OWN_AUDITED_OBJECTS_PER_SECOND = 20;

/**
 * The EndpointSlice watch is renewed this often. Only the server can end a watch on time, so
 * that proves what a ping cannot: that events would have come through.
 */
export function heartbeatSeconds(nodes: number): number {
  const seconds = Math.ceil(nodes / HEARTBEATS_PER_SECOND);
  return Math.min(Math.max(seconds, MIN_HEARTBEAT_SECONDS), MAX_HEARTBEAT_SECONDS);
}

export function staleAfterMs(nodes: number): number {
  return 1000 * heartbeatSeconds(nodes) + STALE_MARGIN_MS;
}

/** The time over which the whole cluster can audit one resource within its budget. */
export function auditSpreadMs(nodes: number, objects: number): number {
  return (1000 * nodes * (objects + REQUEST_IN_OBJECTS)) / AUDITED_OBJECTS_PER_SECOND;
}

export function auditPeriodMs(nodes: number, objects: number): number {
  const ownMs = (1000 * objects) / OWN_AUDITED_OBJECTS_PER_SECOND;
  return Math.max(MIN_AUDIT_MS, ownMs, auditSpreadMs(nodes, objects));
}
