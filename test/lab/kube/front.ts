// An API server as the kubectl plugin meets it, for clusters that have no kubelet: pods/exec speaks
// Kubernetes' WebSocket protocol, and the test decides what runs.
import { execFileSync } from 'node:child_process';
import { once } from 'node:events';
import { mkdtempSync, writeFileSync } from 'node:fs';
import { createServer, type IncomingMessage, type ServerResponse } from 'node:http';
import { createRequire } from 'node:module';
import type { AddressInfo } from 'node:net';
import { join } from 'node:path';
import { type Duplex, PassThrough, type Readable } from 'node:stream';
import { fileURLToPath } from 'node:url';

const ROOT = fileURLToPath(new URL('../../..', import.meta.url));
const CHANNEL = { STDIN: 0, STDOUT: 1, STDERR: 2, STATUS: 3 };
const TOKEN = 'front-token';

interface WebSocket extends NodeJS.EventEmitter {
  send(data: Buffer): void;
  close(): void;
}
// The package comes with the Kubernetes client, without types.
const { WebSocketServer } = createRequire(import.meta.url)('ws') as {
  WebSocketServer: new (options: object) => {
    handleUpgrade(...args: [IncomingMessage, Duplex, Buffer, (socket: WebSocket) => void]): void;
  };
};

export interface Session {
  readonly command: readonly string[];
  readonly stdin: Readable;
  readonly closed: Promise<unknown>;
  stdout(data: string | Buffer): void;
  stderr(data: string | Buffer): void;
  exit(status: number): void;
  hangUp(): void;
}

export interface FrontOptions {
  /** The object at this path. A rejection with ` 404 ` or the like in its message gives that status. */
  get(url: URL): unknown;
  /** What to do in this pod, or an HTTP status to refuse with, or `ignore` to leave the request hanging. */
  exec(pod: string): ((session: Session) => void) | number | 'ignore';
}

/** Returns a kubeconfig that leads to it, written in `directory`. */
export async function startFront(directory: string, options: FrontOptions): Promise<string> {
  const sockets = new WebSocketServer({ noServer: true });
  const server = createServer((request, response) => void serve(options, request, response));
  server.on('connection', (socket) => socket.unref().on('error', () => {}));
  server.on('upgrade', (request: IncomingMessage, socket: Duplex, head: Buffer) => {
    const url = new URL(request.url ?? '', 'http://front');
    const pod = /\/pods\/(.*)\/exec$/.exec(url.pathname)?.[1] ?? '';
    const action = request.headers.authorization === `Bearer ${TOKEN}` ? options.exec(pod) : 401;
    if (typeof action === 'number') socket.end(`HTTP/1.1 ${action} No\r\n\r\n`);
    if (typeof action !== 'function') return;
    sockets.handleUpgrade(request, socket, head, (ws) => action(sessionOf(ws, url)));
  });
  await once(server.listen(0, '127.0.0.1').unref(), 'listening');

  const { port } = server.address() as AddressInfo;
  const cluster = { server: `http://127.0.0.1:${port}`, 'insecure-skip-tls-verify': true };
  const file = join(mkdtempSync(join(directory, 'front-')), 'kubeconfig');
  const kubeconfig = {
    clusters: [{ name: 'front', cluster }],
    users: [{ name: 'front', user: { token: TOKEN } }],
    contexts: [{ name: 'front', context: { cluster: 'front', user: 'front' } }],
    'current-context': 'front',
  };
  writeFileSync(file, JSON.stringify(kubeconfig));
  return file;
}

async function serve(options: FrontOptions, request: IncomingMessage, response: ServerResponse) {
  response.setHeader('content-type', 'application/json');
  try {
    response.end(JSON.stringify(await options.get(new URL(request.url ?? '', 'http://front'))));
  } catch (error) {
    const { message } = error as Error;
    response.statusCode = Number(/ ([45]\d\d) /.exec(message)?.[1] ?? 500);
    response.end(JSON.stringify({ message }));
  }
}

function sessionOf(socket: WebSocket, url: URL): Session {
  const stdin = new PassThrough();
  socket.on(
    'message',
    (data: Buffer) => data[0] === CHANNEL.STDIN && stdin.write(data.subarray(1)),
  );
  const send = (channel: number, data: string | Buffer): void =>
    socket.send(Buffer.concat([Buffer.of(channel), Buffer.from(data)]));
  return {
    command: url.searchParams.getAll('command'),
    stdin,
    closed: new Promise((resolve) => socket.on('close', resolve).on('error', resolve)),
    stdout: (data) => send(CHANNEL.STDOUT, data),
    stderr: (data) => send(CHANNEL.STDERR, data),
    hangUp: () => socket.close(),
    exit(status) {
      const causes = [{ reason: 'ExitCode', message: String(status) }];
      const failure = { status: 'Failure', reason: 'NonZeroExitCode', details: { causes } };
      send(CHANNEL.STATUS, JSON.stringify(status === 0 ? { status: 'Success' } : failure));
      socket.close();
    },
  };
}

/** Builds the plugin as `npm run build` does, into a folder that has nothing else. */
export function installPlugin(directory: string): string {
  const file = join(directory, 'kubectl-holdfast');
  execFileSync('npm', ['run', '--silent', 'build:plugin', '--', `--outfile=${file}`], {
    cwd: ROOT,
  });
  return file;
}
