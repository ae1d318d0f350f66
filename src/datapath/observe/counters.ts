import type { Tables } from '../maps/table.ts';

/** How often the datapath has come to an outcome, on all CPUs together. */
export function countOf({ counters }: Tables, outcome: number): number {
  return Number(counters.getPerCpu(outcome).reduce((sum, { count }) => sum + count, 0n));
}

export function countFlows({ flow_census }: Tables): number {
  return Number(flow_census.get(0)?.count ?? 0);
}
