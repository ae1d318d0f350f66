// Owns the socket. gRPC itself is loaded when the first client comes, since most agents never see one.
import { once } from 'node:events';
import { lstatSync, mkdirSync, rmSync } from 'node:fs';
import type { Http2Server } from 'node:http2';
import { connect, createServer } from 'node:net';
import { dirname } from 'node:path';
import type { ApiContext } from './context.ts';
import { HoldfastError, messageOf } from '../errors.ts';
import { log } from '../log.ts';
import { checkSocketPath } from './socket-path.ts';

/** Only a backstop for descriptors: `createLimitedServer` keeps far fewer open. */
const MAX_CONNECTIONS = 1024;
const OWNER_ONLY = 0o177;

/** Listens until `signal` aborts. */
export async function serveApi(api: ApiContext, path: string, signal: AbortSignal): Promise<void> {
  checkSocketPath(path);
  let grpc: Promise<Http2Server> | undefined;
  const server = createServer((socket) => {
    socket.on('error', () => socket.destroy());
    grpc ??= import('./grpc.ts').then(({ createGrpcServer }) => createGrpcServer(api));
    grpc.then(
      (loaded) => loaded.emit('connection', socket),
      (error: unknown) => server.emit('error', error),
    );
  });
  server.maxConnections = MAX_CONNECTIONS;

  try {
    mkdirSync(dirname(path), { recursive: true });
    await clearDeadSocket(path);
    // Binding is synchronous, so the socket is never open to others, and no other file is affected.
    const umask = process.umask(OWNER_ONLY);
    server.listen({ path, signal });
    process.umask(umask);
    await once(server, 'listening');
  } catch (cause) {
    const message = `cannot serve the status API on ${path}: ${messageOf(cause)}`;
    throw new HoldfastError('environment', `${message}. Choose another --api-socket.`, { cause });
  }
  server.on('error', (err) => log.warn({ err }, 'The status API could not take a connection'));
}

async function clearDeadSocket(path: string): Promise<void> {
  const found = lstatSync(path, { throwIfNoEntry: false });
  if (!found) return;
  if (!found.isSocket()) throw new Error('something that is not a socket is there');

  const socket = connect(path);
  const answers = await once(socket, 'connect').then(
    () => true,
    () => false,
  );
  socket.destroy();
  if (answers) throw new Error('another process is listening there');
  rmSync(path, { force: true });
}
