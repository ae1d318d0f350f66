import { isProbe } from '../../model/probe-ports.ts';
import { encode, nameOf, namesOf, u32 } from '../maps/codec.ts';
import { flowCodec, FlowFlags, FlowState, Protocol, Side, tupleCodec } from '../maps/layout.gen.ts';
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

/** What it takes to hand a flow to conntrack, or to reset it. */
export interface FlowDetails {
  /** The source that the node's stack sees. Undefined if the flow is translated only at egress. */
  readonly innerSource: Endpoint | undefined;
  /** TCP: the sequence number that each end expects next. SCTP: the tag that each end expects. */
  readonly expected: { readonly client: number; readonly backend: number };
}

const { state, flags, seen, innerPort, wirePort, connection } = flowCodec.fields;

export function fieldOf<T>(
  bytes: Buffer,
  [offset, codec]: readonly [number, { read(bytes: Buffer, offset: number): T }],
): T {
  return codec.read(bytes, offset);
}

/** Takes constant memory. The readiness probe's flows are left out. */
export function readFlows(tables: Tables, filter: TrafficFilter): AsyncGenerator<FlowRow> {
  return readRows(tables, filter, (row) => row);
}

export function readFlowDetails(tables: Tables): AsyncGenerator<FlowRow & FlowDetails> {
  return readRows(tables, {}, (row, key, value) => Object.assign(row, detailsOf(key, value)));
}

async function* readRows<T>(
  tables: Tables,
  filter: TrafficFilter,
  finish: (row: FlowRow, key: Buffer, value: Buffer) => T,
): AsyncGenerator<T> {
  const names = new Names(tables);
  for await (const batch of storedFlows(tables.flows.map)) {
    const now = process.hrtime.bigint();
    for (const { key, value } of batch) {
      const { id, backend, wireSource } = fieldOf(value, connection);
      const isObserved = (fieldOf(value, flags) & FlowFlags.NETFILTER) !== 0;
      const asked = isObserved && {
        destination: wireSource,
        destinationPort: fieldOf(value, innerPort),
      };
      const conversation = conversationOf(
        { ...tupleCodec.read(key, 0), ...asked },
        backend,
        names.of(id),
      );
      if (isProbe(id) || !matches(filter, conversation)) continue;

      const { client } = conversation;
      const source = fieldOf(value, wirePort)
        ? { address: wireSource, port: fieldOf(value, wirePort) }
        : {
            address: client.address,
            port: (!isObserved && fieldOf(value, innerPort)) || client.port,
          };
      const row = Object.assign(conversation, {
        seenAs:
          source.address === client.address && source.port === client.port ? undefined : source,
        state: nameOf(FlowState, fieldOf(value, state)),
        flags: namesOf(FlowFlags, fieldOf(value, flags)),
        idleSeconds: Math.max(0, Math.floor(Number(now - fieldOf(value, seen)) / 1e9)),
      });
      yield finish(row, key, value);
    }
  }
}

function detailsOf(key: Buffer, value: Buffer): FlowDetails {
  const { source, side, protocol } = tupleCodec.read(key, 0);
  const [client, backend] = fieldOf(value, connection).progress;
  return {
    innerSource:
      side === Side.INGRESS ? { address: source, port: fieldOf(value, innerPort) } : undefined,
    expected:
      protocol === Protocol.SCTP
        ? { client: tagOf(backend?.next), backend: tagOf(client?.next) }
        : { client: client?.acknowledged ?? 0, backend: backend?.acknowledged ?? 0 },
  };
}

/** SCTP's tags are stored as they are on the wire. */
function tagOf(stored = 0): number {
  return encode(u32, stored).readUInt32BE();
}
