import { once } from 'node:events';
import { connect } from 'node:net';
import { type Client, Code, ConnectError, createClient } from '@connectrpc/connect';
import { createGrpcTransport, Http2SessionManager } from '@connectrpc/connect-node';
import { type ErrorCode, hasErrno, HoldfastError, messageOf } from '../errors.ts';
import { StatusService } from './gen/holdfast/v1/status_pb.ts';
import { checkSocketPath } from './socket-path.ts';

export type StatusClient = Client<typeof StatusService>;

const BASE_URL = 'http://holdfast';
const TIMEOUT_MS = 30_000;
const ERROR_CODES: Partial<Record<Code, ErrorCode>> = {
  [Code.InvalidArgument]: 'usage',
  [Code.NotFound]: 'not-found',
  [Code.FailedPrecondition]: 'unavailable',
};

/** Calls `use` with a client, and turns its failures into errors for an operator. */
export async function withAgent<T>(
  path: string,
  use: (client: StatusClient) => Promise<T>,
): Promise<T> {
  checkSocketPath(path);
  const socket = connect({ path });
  await once(socket, 'connect').catch((cause: unknown) => {
    throw unreachable(path, cause);
  });
  const sessionManager = new Http2SessionManager(BASE_URL, {}, { createConnection: () => socket });
  const transport = createGrpcTransport({
    baseUrl: BASE_URL,
    sessionManager,
    defaultTimeoutMs: TIMEOUT_MS,
  });
  try {
    return await use(createClient(StatusService, transport));
  } catch (cause) {
    if (!(cause instanceof ConnectError)) throw cause;
    const code = ERROR_CODES[cause.code];
    if (code) throw new HoldfastError(code, cause.rawMessage, { cause });
    const message = `the agent at ${path} did not answer: ${cause.rawMessage}. See its log.`;
    throw new HoldfastError('unavailable', message, { cause });
  } finally {
    sessionManager.abort();
    socket.destroy();
  }
}

function unreachable(path: string, cause: unknown): HoldfastError {
  if (hasErrno(cause, 'EACCES', 'EPERM')) {
    return new HoldfastError('environment', `only root may use ${path}.`, { cause });
  }
  const why = hasErrno(cause, 'ENOENT', 'ECONNREFUSED') ? '' : ` (${messageOf(cause)})`;
  return new HoldfastError(
    'unavailable',
    `no agent is listening on ${path}${why}. Start "holdfast agent", or pass the --api-socket that ` +
      'it uses. "holdfast map dump services" shows what the kernel serves without one.',
    { cause },
  );
}
