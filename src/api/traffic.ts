// Streams of flows and of trace events. Both are read from the kernel only as the client takes them.
import type { MessageInitShape } from '@bufbuild/protobuf';
import { Code, ConnectError } from '@connectrpc/connect';
import type { ApiContext } from './context.ts';
import { withFastPath } from '../datapath/fastpath/describe.ts';
import type { TrafficFilter } from '../datapath/observe/conversation.ts';
import { readFlows } from '../datapath/observe/flows.ts';
import { readTrace } from '../datapath/observe/trace.ts';
import { HoldfastError } from '../errors.ts';
import { addressArgument, portArgument, protocolArgument } from './arguments.ts';
import type * as pb from './gen/holdfast/v1/status_pb.ts';

const FLOWS_PER_RESPONSE = 256;

export async function* listFlows(
  api: ApiContext,
  request: pb.ListFlowsRequest,
): AsyncGenerator<MessageInitShape<typeof pb.ListFlowsResponseSchema>> {
  const flows: MessageInitShape<typeof pb.FlowSchema>[] = [];
  const { tables } = api.datapath;
  for await (const row of withFastPath(tables, readFlows(tables, filterOf(request.filter)))) {
    const { seenAs, state, flags, idleSeconds, ...conversation } = row;
    flows.push({ conversation, seenAs, state, flags: [...flags], idleSeconds });
    if (flows.length === FLOWS_PER_RESPONSE) yield { flows: flows.splice(0) };
  }
  yield { flows };
}

export async function* trace(
  api: ApiContext,
  { filter, onlyDrops }: pb.TraceRequest,
  signal: AbortSignal,
): AsyncGenerator<MessageInitShape<typeof pb.TraceResponseSchema>> {
  const batches = readTrace(api.config.bpfRoot, { ...filterOf(filter), onlyDrops }, signal);
  // A client may vanish while a write is waiting, which would leave the pins open.
  signal.addEventListener('abort', () => void batches.return(undefined).catch(() => undefined));
  try {
    for await (const { events, lost, pausedSeconds } of batches) {
      yield {
        events: events.map(({ time, outcome, ...conversation }) => ({
          time: time.toISOString(),
          outcome,
          conversation,
        })),
        lost: BigInt(lost),
        pausedSeconds,
      };
    }
  } catch (error) {
    if (!(error instanceof HoldfastError)) throw error;
    throw new ConnectError(error.message, Code.Unavailable);
  }
}

function filterOf(filter: pb.TrafficFilter | undefined): TrafficFilter {
  if (!filter) return {};
  const { service, namespace, protocol, address, port } = filter;
  return {
    service,
    namespace,
    protocol: protocol === '' ? undefined : protocolArgument(protocol),
    address: address === '' ? undefined : addressArgument(address),
    port: port === 0 ? undefined : portArgument(port),
  };
}
