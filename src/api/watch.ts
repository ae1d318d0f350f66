import type { MessageInitShape } from '@bufbuild/protobuf';
import { Code, ConnectError } from '@connectrpc/connect';
import type { ApiContext } from './context.ts';
import type { ObjectKey } from '../kube/objects.ts';
import { isInNamespace } from './arguments.ts';
import { describeService } from './describe.ts';
import type {
  WatchServicesRequest,
  WatchServicesResponseSchema,
} from './gen/holdfast/v1/status_pb.ts';
import { takeTurn } from './turns.ts';

const MAX_BEHIND = 10_000;

/** Only names are queued, each once. A Service is described when the client is ready for it. */
export async function* watchServices(
  api: ApiContext,
  { namespace }: WatchServicesRequest,
  signal: AbortSignal,
): AsyncGenerator<MessageInitShape<typeof WatchServicesResponseSchema>> {
  const pending = new Set<ObjectKey>();
  let wake = (): void => undefined;
  const enqueue = (key: ObjectKey): void => {
    if (pending.size < MAX_BEHIND && isInNamespace(key, namespace)) pending.add(key);
    wake();
  };
  if (signal.aborted) return;
  const unsubscribe = api.view.onProgrammed(enqueue);
  // Not left to `finally`, which never runs if the client vanishes while a write is waiting.
  signal.addEventListener('abort', () => {
    unsubscribe();
    wake();
  });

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
    const service = api.view.service(name);
    yield { name, service: service && describeService(api, service) };
    await takeTurn();
  }
}
