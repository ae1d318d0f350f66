// What the three health paths answer. Pure: everything it knows is in `Observation`.
import { FAMILIES } from '../net/address.ts';
import type { SourceStatus } from '../kube/source.ts';
import { jsonReply, type Reply } from './listener.ts';

export interface Observation {
  readonly now: number;
  /** How long a change may wait before the agent counts as stuck. */
  readonly timeoutMs: number;
  readonly lastSyncAt: number | undefined;
  readonly lagMs: number;
  /** How long the data has been stale although the API server answers. */
  readonly staleWhileReachableMs: number;
  readonly nodeEligible: boolean;
  readonly source: SourceStatus;
  readonly faults: readonly string[];
}

/** Go's zero time. */
const NEVER = '0001-01-01T00:00:00Z';

/** No change is overdue, as kube-proxy judges. Stale data does not count: it would fail every node at once. */
export function isHealthy({ lagMs, timeoutMs }: Observation): boolean {
  return lagMs < timeoutMs;
}

/** Will traffic that a balancer sends here be served? */
export function healthz(seen: Observation, takesOutsideTraffic: boolean): Reply {
  const healthy = takesOutsideTraffic && isHealthy(seen);
  return jsonReply(healthy && seen.nodeEligible, kubeProxyBody(seen, healthy, seen.nodeEligible));
}

/** Would a restart help? */
export function livez(seen: Observation): Reply {
  const healthy = isHealthy(seen) && seen.staleWhileReachableMs < seen.timeoutMs;
  return jsonReply(healthy, kubeProxyBody(seen, healthy, undefined));
}

/** Is the datapath attached, verified and up to date? */
export function readyz(seen: Observation): Reply {
  const problems = problemsOf(seen);
  const ready = problems.length === 0;
  const { ageMs } = seen.source;
  const dataAgeSeconds = ageMs === undefined ? null : Math.round(ageMs) / 1000;
  return jsonReply(ready, { ready, dataAgeSeconds, problems });
}

export function problemsOf(seen: Observation): string[] {
  const { source } = seen;
  const problems = [...seen.faults];
  if (source.stale) {
    const state =
      source.ageMs === undefined ? 'has not arrived in full' : `is ${seconds(source.ageMs)} old`;
    const cause = source.lastError === undefined ? '' : `: ${source.lastError}`;
    problems.push(`the data from ${source.location} ${state}${cause}`);
  }
  if (!isHealthy(seen)) problems.push(`a change has gone unapplied for ${seconds(seen.lagMs)}`);
  else if (seen.lastSyncAt === undefined) problems.push('the first sync has not finished');
  return problems;
}

function kubeProxyBody(
  seen: Observation,
  healthy: boolean,
  nodeEligible: boolean | undefined,
): object {
  const currentTime = new Date(seen.now).toISOString();
  const lastSync = seen.lastSyncAt === undefined ? NEVER : new Date(seen.lastSyncAt).toISOString();
  const perFamily = FAMILIES.map((family) => [family, { lastUpdated: lastSync, healthy }] as const);
  return {
    lastUpdated: healthy && nodeEligible !== false ? currentTime : lastSync,
    currentTime,
    nodeEligible,
    healthy,
    status: seen.lastSyncAt === undefined ? undefined : Object.fromEntries(perFamily),
  };
}

function seconds(ms: number): string {
  return `${Math.round(ms / 1000)} s`;
}
