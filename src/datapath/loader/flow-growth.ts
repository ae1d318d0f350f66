// When the flow table should grow, and to what size.
import { type AgentConfig, MOST_FLOWS } from '../../config/agent-config.ts';
import { FlowState, Role } from '../maps/layout.gen.ts';
import type { Tables } from '../maps/table.ts';
import { countFlows } from '../observe/counters.ts';

/** A masqueraded flow's four entries. */
const BYTES_PER_FLOW = 1024;
const SHARE_OF_MEMORY = 1 / 16;
const LASTING: readonly number[] = [FlowState.ESTABLISHED, FlowState.HALF_CLOSED];

export interface FlowBounds {
  readonly least: number;
  readonly most: number;
}

export function flowBoundsOf(
  { minFlows, maxFlows }: Pick<AgentConfig, 'minFlows' | 'maxFlows'>,
  memoryBytes: number,
): FlowBounds {
  const affordable = Math.floor((memoryBytes * SHARE_OF_MEMORY) / BYTES_PER_FLOW);
  const most = maxFlows ?? Math.max(minFlows, Math.min(affordable, MOST_FLOWS));
  return { least: Math.min(minFlows, most), most };
}

export function within({ least, most }: FlowBounds, flows: number): number {
  return Math.min(most, Math.max(least, flows));
}

/**
 * Whether over half of the table is flows that cannot be evicted. The others are no reason to grow:
 * a flood would fill any table.
 */
export async function isCrowded(tables: Tables, size: number): Promise<boolean> {
  const count = countFlows(tables);
  if (count <= size / 2) return false;
  // Entries come in the order of their hashes, so the first batch is a fair sample.
  for await (const sample of tables.flows.batches()) {
    const owners = sample.filter(({ value }) => value.role === Role.OWNER);
    const lasting = owners.filter(({ value }) => LASTING.includes(value.state));
    return (count * lasting.length) / owners.length > size / 2;
  }
  return false;
}
