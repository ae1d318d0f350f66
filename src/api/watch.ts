import type { MessageInitShape } from '@bufbuild/protobuf';
import { Code, ConnectError } from '@connectrpc/connect';
import { setImmediate as nextTurn } from 'node:timers/promises';
import type { Agent } from '../agent/agent.ts';
import type { ObjectKey } from '../kube/objects.ts';
import { isInNamespace } from './arguments.ts';
import { describeService } from './describe.ts';
import type {
  WatchServicesRequest,
  WatchServicesResponseSchema,
} from './gen/holdfast/v1/status_pb.ts';

const MAX_BEHIND = 10_000;

/** Only names are queued, each once. A Service is described when the client is ready for it. */
export async function* watchServices(
  agent: Agent,
  { namespace }: WatchServicesRequest,
  signal: AbortSignal,
): AsyncGenerator<MessageInitShape<typeof WatchServicesResponseSchema>> {
  const pending = new Set<ObjectKey>();
  let wake = (): void => undefined;
  const enqueue = (key: ObjectKey): void => {
    if (pending.size < MAX_BEHIND && isInNamespace(key, namespace)) pending.add(key);
    wake();
  };
  // Not left to `finally`, which never runs if the client vanishes while a write is waiting.
  signal.addEventListener('abort', () => {
    agent.reconciler.off('programmed', enqueue);
    wake();
  });
  if (signal.aborted) return;
  agent.reconciler.on('programmed', enqueue);

  yield {};
  for (;;) {
    signal.throwIfAborted();
    if (pending.size >= MAX_BEHIND) {
      throw new ConnectError('the client has fallen too far behind', Code.ResourceExhausted);
    }
    const [name] = pending;
    if (name === undefined) {
      await new Promise<void>((resolve) => (wake = resolve));
      continue;
    }
    pending.delete(name);
    const service = agent.parts.store.services.get(name);
    yield { name, service: service && describeService(agent, service) };
    await nextTurn();
  }
}
