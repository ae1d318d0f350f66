import { isProbe } from '../../model/probe-ports.ts';
import { encode, nameOf, namesOf, u32 } from '../maps/codec.ts';
import { flowCodec, FlowFlags, FlowState, Protocol, Side } from '../maps/layout.gen.ts';
import { clientTupleOf, fieldOf, storedFlows } from '../maps/stored-flows.ts';
import type { Tables } from '../maps/table.ts';
import {
  type Conversation,
  conversationOf,
  type Endpoint,
  matches,
  type TrafficFilter,
} from './conversation.ts';
import { Names } from './names.ts';
import { netfilterSourceOf } from './netfilter-source.ts';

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

const { fields } = flowCodec;
/** The flags from FLOW_COUNTED on are the datapath's bookkeeping. */
const LISTED_FLAGS = FlowFlags.COUNTED - 1;

/** Takes constant memory. The readiness probe's flows are left out. */
export function readFlows(tables: Tables, filter: TrafficFilter): AsyncGenerator<FlowRow> {
  return readRows(tables, filter, async (row) =>
    row.flags.includes('netfilter') && row.flags.includes('masquerade')
      ? Object.assign(row, { seenAs: await netfilterSourceOf(row) })
      : row,
  );
}

export function readFlowDetails(tables: Tables): AsyncGenerator<FlowRow & FlowDetails> {
  return readRows(tables, {}, (row, record) => Object.assign(row, detailsOf(record, row)));
}

async function* readRows<T>(
  tables: Tables,
  filter: TrafficFilter,
  finish: (row: FlowRow, record: Buffer) => T | Promise<T>,
): AsyncGenerator<T> {
  const names = new Names(tables);
  for await (const batch of storedFlows(tables.flows.map)) {
    const now = Number(process.hrtime.bigint() / 1_000_000n);
    for (const record of batch) {
      const [id, flags] = [fieldOf(record, fields.id), fieldOf(record, fields.flags)];
      const isObserved = (flags & FlowFlags.NETFILTER) !== 0;
      const asked = isObserved && {
        destination: fieldOf(record, fields.frontend),
        destinationPort: fieldOf(record, fields.innerPort),
      };
      const conversation = conversationOf(
        { ...clientTupleOf(record), ...asked },
        fieldOf(record, fields.backend),
        names.of(id),
      );
      if (isProbe(id) || !matches(filter, conversation)) continue;

      // The datapath's clock is 32 bits of milliseconds.
      const idleMs = (now - fieldOf(record, fields.seen)) | 0;
      const row = Object.assign(conversation, {
        seenAs: isObserved ? undefined : changedSourceOf(record, conversation.client),
        state: nameOf(FlowState, fieldOf(record, fields.state)),
        flags: namesOf(FlowFlags, flags & LISTED_FLAGS),
        idleSeconds: Math.max(0, Math.floor(idleMs / 1000)),
      });
      yield finish(row, record);
    }
  }
}

function changedSourceOf(record: Buffer, client: Endpoint): Endpoint | undefined {
  const wirePort = fieldOf(record, fields.wirePort);
  const source = wirePort
    ? { address: fieldOf(record, fields.wireSource), port: wirePort }
    : { address: client.address, port: fieldOf(record, fields.innerPort) };
  return source.address === client.address && source.port === client.port ? undefined : source;
}

function detailsOf(record: Buffer, { client: { address } }: FlowRow): FlowDetails {
  const [side, protocol] = [fieldOf(record, fields.side), fieldOf(record, fields.protocol)];
  const [client, backend] = fieldOf(record, fields.peers);
  return {
    innerSource:
      side === Side.INGRESS ? { address, port: fieldOf(record, fields.innerPort) } : undefined,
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
