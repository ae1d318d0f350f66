import type { Tables } from '../datapath/maps/table.ts';
import { Scope } from '../datapath/maps/layout.gen.ts';
import { skippedFor } from '../datapath/observe/backends.ts';
import type { ProxiedPort } from '../model/proxied-port.ts';
import type * as pb from './gen/holdfast/v1/status_pb.ts';

type Balancing = Pick<ProxiedPort, 'algorithm' | 'skipDeadBackends'>;

/** Fills in what the datapath has seen of each endpoint, at the cost of a system call or two each. */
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
    endpoint.moves = tables.traffic.get(key)?.moves ?? 0n;
    const state = countsLoad || skipDeadBackends ? tables.backend_states.get(key) : undefined;
    if (countsLoad) endpoint.connections = state?.connections ?? 0;
    if (!skipDeadBackends) continue;
    if (cluster?.included) cluster.skippedFor = skippedFor(state, Scope.CLUSTER, clusterSize) ?? '';
    if (local?.included) local.skippedFor = skippedFor(state, Scope.LOCAL, localSize) ?? '';
  }
}
