import { isProbe } from '../../model/probe-ports.ts';
import { nameOf, namesOf } from '../maps/codec.ts';
import { flowCodec, FlowFlags, FlowState, Role, tupleCodec } from '../maps/layout.gen.ts';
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

/** A flow's bytes, from which a reader decodes no more than it needs. */
export interface StoredFlow {
  readonly key: Buffer;
  readonly value: Buffer;
}

const { role, state, flags, seen, innerPort, wirePort, connection } = flowCodec.fields;

export function fieldOf<T>(
  bytes: Buffer,
  [offset, codec]: readonly [number, { read(bytes: Buffer, offset: number): T }],
): T {
  return codec.read(bytes, offset);
}

/** Each flow once, without the links that lead to it, a batch at a time. */
export async function* storedFlows({ flows }: Tables): AsyncGenerator<StoredFlow[]> {
  const { keySize, valueSize } = flows.map.info;
  for await (const { keys, values } of flows.map.batches()) {
    const owners = [];
    for (let keyAt = 0, valueAt = 0; keyAt < keys.length; keyAt += keySize, valueAt += valueSize) {
      if (values[valueAt + role[0]] !== Role.OWNER) continue;
      owners.push({ key: keys.subarray(keyAt), value: values.subarray(valueAt) });
    }
    yield owners;
  }
}

/** Takes constant memory. The readiness probe's flows are left out. */
export async function* readFlows(tables: Tables, filter: TrafficFilter): AsyncGenerator<FlowRow> {
  const names = new Names(tables);
  for await (const batch of storedFlows(tables)) {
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
