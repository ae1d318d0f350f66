// What the datapath has learnt of backends. It follows bpf/select/health.h.
import { joinHostPort } from '../../net/address.ts';
import {
  ANSWER_TIMEOUT_MS,
  type BackendState,
  type MemberKey,
  type Port,
  PortFlags,
  Scope,
} from '../maps/layout.gen.ts';
import type { Tables } from '../maps/table.ts';

const ANSWER_TIMEOUT_NS = BigInt(ANSWER_TIMEOUT_MS) * 1_000_000n;
const SCOPES = [Scope.CLUSTER, Scope.LOCAL] as const;
type ScopeNumber = (typeof SCOPES)[number];

/** Whose new flows pass over a backend in one of its port's sets: `everyone`, or one address. */
export function skippedFor(
  state: BackendState | undefined,
  scope: ScopeNumber,
  setSize: number,
): string | undefined {
  const rank = state?.skipRanks[scope] ?? 0;
  if (!state || rank === 0 || rank > setSize / 2) return undefined;
  const { othersSince, firstClient } = state;
  const confirmed = othersSince > 0n && process.hrtime.bigint() - othersSince > ANSWER_TIMEOUT_NS;
  return confirmed ? 'everyone' : firstClient;
}

/** How many backends of each port are skipped for everyone. Ports with none are left out. */
export async function countSkipped(tables: Tables): Promise<Map<bigint, number>> {
  const suspects = new Map<bigint, { key: MemberKey; value: BackendState }[]>();
  for (const entry of await tables.backend_states.dump()) {
    if (!entry.value.skipRanks.some(Boolean)) continue;
    const ofPort = suspects.get(entry.key.id) ?? [];
    ofPort.push(entry);
    suspects.set(entry.key.id, ofPort);
  }

  const counts = new Map<bigint, number>();
  for (const [id, entries] of suspects) {
    const port = tables.ports.get({ id });
    if (!port || !(port.flags & PortFlags.SKIP_DEAD_BACKENDS)) continue;
    // A state outlives its backend, so it counts only while that is in the set.
    const sets = SCOPES.map((scope) => ({ scope, backends: readSet(tables, id, port, scope) }));
    const { length } = entries.filter(({ key, value }) =>
      sets.some(
        ({ scope, backends }) =>
          backends.has(joinHostPort(key.address, key.port)) &&
          skippedFor(value, scope, backends.size) === 'everyone',
      ),
    );
    if (length > 0) counts.set(id, length);
  }
  return counts;
}

function readSet(tables: Tables, id: bigint, port: Port, scope: ScopeNumber): Set<string> {
  const [schedule, count] =
    scope === Scope.LOCAL
      ? [port.localSchedule, port.localCount]
      : [port.clusterSchedule, port.clusterCount];
  const set = schedule.id === 0n ? { id, scope } : { id: schedule.id, scope: Scope.CLUSTER };
  const backends = new Set<string>();
  for (let index = 0; index < count; index++) {
    const backend = tables.backends.get({ ...set, index })?.backend;
    if (backend) backends.add(joinHostPort(backend.address, backend.port || schedule.targetPort));
  }
  return backends;
}
