import {
  createServer,
  type Http2Server,
  type Http2ServerRequest,
  type Http2ServerResponse,
  type Http2Session,
  type ServerOptions,
} from 'node:http2';
import { Code } from '@connectrpc/connect';

type Handler = (request: Http2ServerRequest, response: Http2ServerResponse) => void;

const MAX_SESSIONS = 64;
/** How long a client that found no room has to make a call and hear why. */
const REFUSAL_MS = 2000;
const REFUSAL = {
  'content-type': 'application/grpc',
  'grpc-status': Code.ResourceExhausted,
  'grpc-message': `too many clients: ${MAX_SESSIONS} have a call open`,
};

/**
 * When the server is full, the client that has been idle for longest makes room for a new one; gRPC
 * clients reconnect by themselves. If all have a call open, the new one's calls are refused.
 */
export function createLimitedServer(options: ServerOptions, handler: Handler): Http2Server {
  /** The open calls of each admitted session. The most recently used comes last. */
  const calls = new Map<Http2Session, number>();
  const count = (session: Http2Session, change: number): void => {
    const before = calls.get(session);
    if (before !== undefined && calls.delete(session)) calls.set(session, before + change);
  };

  const server = createServer(options, (request, response) => {
    const { session } = request.stream;
    if (!session || !calls.has(session)) {
      request.stream.respond(REFUSAL, { endStream: true });
      session?.close();
      return;
    }
    count(session, 1);
    request.stream.on('close', () => count(session, -1));
    handler(request, response);
  });

  return server.on('session', (session) => {
    if (calls.size === MAX_SESSIONS) {
      const [idle] = [...calls].find(([, open]) => open === 0) ?? [];
      if (!idle) {
        setTimeout(() => session.destroy(), REFUSAL_MS).unref();
        return;
      }
      calls.delete(idle);
      idle.destroy();
    }
    calls.set(session, 0);
    session.on('close', () => calls.delete(session));
  });
}
