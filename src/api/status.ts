import { create } from '@bufbuild/protobuf';
import type { Agent } from '../agent/agent.ts';
import { countFlows } from '../datapath/observe/counters.ts';
import { TABLES } from '../sync/plan/entries.ts';
import { VERSION } from '../version.ts';
import { type GetStatusResponse, GetStatusResponseSchema } from './gen/holdfast/v1/status_pb.ts';

export function statusOf({ parts, health, reconciler, drift, nat }: Agent): GetStatusResponse {
  const { config, store, source, datapath, tables } = parts;
  const problems = health.problems();
  const { ageMs, ...sourceStatus } = source.status();
  const { hooks, warnings, ...datapathStatus } = datapath.status();
  const capacity = tables.capacity();
  const used = reconciler.ownership.usedByServices();
  const working = reconciler.isSyncing ? 'syncing' : 'synced';

  return create(GetStatusResponseSchema, {
    version: VERSION,
    node: config.nodeName,
    ready: problems.length === 0,
    problems,
    source: {
      ...sourceStatus,
      ageSeconds: ageMs === undefined ? undefined : Math.round(ageMs) / 1000,
      completeness: store.completeness,
    },
    sync: {
      state: reconciler.mayWrite ? working : 'waiting',
      services: store.services.size,
      servicesWithWarnings: reconciler.notices.size,
      writes: BigInt(reconciler.programmer.totalWrites),
      repairs: BigInt(drift.found),
    },
    datapath: {
      ...datapathStatus,
      adopted: datapath.adopted,
      warnings: [...warnings],
      attachments: hooks.map(({ program, mechanism, targetName }) => ({
        program,
        mechanism,
        target: targetName,
      })),
      flows: countFlows(datapath.tables),
    },
    nat: nat.status(),
    tables: TABLES.map((name) => ({
      name,
      entries: used[name],
      capacity: capacity[name],
      limit: config.maxTableEntries,
    })),
  });
}
