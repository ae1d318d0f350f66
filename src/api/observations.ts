import { create } from '@bufbuild/protobuf';
import type { Tables } from '../datapath/maps/table.ts';
import { type BackendHealth, Scope } from '../datapath/maps/layout.gen.ts';
import { skippedFor } from '../datapath/observe/backends.ts';
import { HANDSHAKE_BOUNDS_SECONDS } from '../datapath/observe/health.ts';
import type { ProxiedPort } from '../model/proxied-port.ts';
import * as pb from './gen/holdfast/v1/status_pb.ts';

type Balancing = Pick<ProxiedPort, 'algorithm' | 'skipDeadBackends'>;

/** Fills in what the datapath has seen of each endpoint, at the cost of a few system calls each. */
export function addObservations(
  { id: hexId, endpoints }: pb.Port,
  { algorithm, skipDeadBackends }: Balancing,
  tables: Tables,
): void {
  const id = BigInt(`0x${hexId}`);
  const countsLoad = algorithm === 'least-connection';
  const clusterSize = endpoints.filter(({ cluster }) => cluster?.included).length;
  const localSize = endpoints.filter(({ local }) => local?.included).length;

  for (const endpoint of endpoints) {
    const { address, port, cluster, local } = endpoint;
    const key = { id, address, port };
    const [traffic, health] = [tables.traffic.get(key), tables.backend_health.get(key)];
    endpoint.moves = traffic?.moves ?? 0n;
    if (traffic ?? health) endpoint.health = describeHealth(traffic?.connections, health);
    const state = countsLoad || skipDeadBackends ? tables.backend_states.get(key) : undefined;
    if (countsLoad) endpoint.connections = state?.connections ?? 0;
    if (!skipDeadBackends) continue;
    if (cluster?.included) cluster.skippedFor = skippedFor(state, Scope.CLUSTER, clusterSize) ?? '';
    if (local?.included) local.skippedFor = skippedFor(state, Scope.LOCAL, localSize) ?? '';
  }
}

function describeHealth(
  connections: bigint | undefined,
  health: BackendHealth | undefined,
): pb.Health {
  return create(pb.HealthSchema, {
    connections,
    refusals: health?.refusals,
    unanswered: health?.unanswered,
    resets: health?.resets,
    handshakeSeconds: Number(health?.handshakeMicroseconds ?? 0) / 1e6,
    handshakes: HANDSHAKE_BOUNDS_SECONDS.map((bound, bucket) => ({
      upToSeconds: bound === Infinity ? undefined : bound,
      count: health?.handshakes[bucket],
    })),
  });
}
