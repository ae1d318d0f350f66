import { isProbe } from '../../model/probe-ports.ts';
import { nameOf, namesOf } from '../maps/codec.ts';
import { flowCodec, FlowFlags, FlowState, tupleCodec } from '../maps/layout.gen.ts';
import { storedFlows } from '../maps/stored-flows.ts';
import type { Tables } from '../maps/table.ts';
import {
  type Conversation,
  conversationOf,
  type Endpoint,
  matches,
  type TrafficFilter,
} from './conversation.ts';
import { Names } from './names.ts';

export interface FlowRow extends Conversation {
  /** The source that the backend sees, if that is not the client's own address and port. */
  readonly seenAs: Endpoint | undefined;
  /** `opening`, `replied`, `established`, `half-closed` or `closed`. */
  readonly state: string;
  readonly flags: readonly string[];
  readonly idleSeconds: number;
}

const { state, flags, seen, innerPort, wirePort, connection } = flowCodec.fields;

export function fieldOf<T>(
  bytes: Buffer,
  [offset, codec]: readonly [number, { read(bytes: Buffer, offset: number): T }],
): T {
  return codec.read(bytes, offset);
}

/** Takes constant memory. The readiness probe's flows are left out. */
export async function* readFlows(tables: Tables, filter: TrafficFilter): AsyncGenerator<FlowRow> {
  const names = new Names(tables);
  for await (const batch of storedFlows(tables.flows.map)) {
    const now = process.hrtime.bigint();
    for (const { key, value } of batch) {
      const { id, backend, wireSource } = fieldOf(value, connection);
      const conversation = conversationOf(tupleCodec.read(key, 0), backend, names.of(id));
      if (isProbe(id) || !matches(filter, conversation)) continue;

      const { client } = conversation;
      const source = fieldOf(value, wirePort)
        ? { address: wireSource, port: fieldOf(value, wirePort) }
        : { address: client.address, port: fieldOf(value, innerPort) || client.port };
      yield Object.assign(conversation, {
        seenAs:
          source.address === client.address && source.port === client.port ? undefined : source,
        state: nameOf(FlowState, fieldOf(value, state)),
        flags: namesOf(FlowFlags, fieldOf(value, flags)),
        idleSeconds: Math.max(0, Math.floor(Number(now - fieldOf(value, seen)) / 1e9)),
      });
    }
  }
}
