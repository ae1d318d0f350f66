// An API server for what a real one cannot be made to do, on a clock that the test advances.
import { execFileSync } from 'node:child_process';
import { once } from 'node:events';
import { readFileSync, writeFileSync } from 'node:fs';
import { createServer as createPlainServer } from 'node:http';
import {
  createSecureServer,
  type Http2ServerRequest,
  type Http2ServerResponse,
  type Http2Session,
} from 'node:http2';
import { createServer as createHttp1Server } from 'node:https';
import { type AddressInfo, connect, createServer, type Server, type Socket } from 'node:net';
import { join } from 'node:path';
import type { TestContext } from 'node:test';
import { openSource } from '../../../src/kube/open.ts';
import { rawService, scratchFolder, sourceParts } from './fixtures.ts';
import { ManualClock } from './manual-clock.ts';

export interface Call {
  readonly resource: string;
  readonly query: URLSearchParams;
  readonly request: Http2ServerRequest;
  readonly response: Http2ServerResponse;
}

const folder = scratchFolder();
export const [CERT_FILE, KEY_FILE] = [join(folder, 'cert.pem'), join(folder, 'key.pem')];
const issue = 'req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=mock';
const names = 'subjectAltName=IP:127.0.0.1,IP:127.0.0.2';
execFileSync(
  'openssl',
  [...issue.split(' '), '-addext', names, '-out', CERT_FILE, '-keyout', KEY_FILE],
  { stdio: 'pipe' },
);
const cert = readFileSync(CERT_FILE);
export const TLS = {
  cert,
  key: readFileSync(KEY_FILE),
  ca: cert,
  requestCert: true,
  rejectUnauthorized: false,
};

export async function listen(t: TestContext, server: Server) {
  const sockets: Socket[] = [];
  server.on('connection', (socket) => sockets.push(socket.on('error', () => undefined)));
  await once(server.listen(0, '127.0.0.1'), 'listening');
  t.after(() => {
    server.close();
    for (const socket of sockets) socket.destroy();
  });
  return (server.address() as AddressInfo).port;
}

export class MockApi {
  readonly objects: Record<string, object[]> = {
    services: [rawService('a')],
    endpointslices: [],
    nodes: [],
  };
  readonly calls: Call[] = [];
  readonly watches = new Set<Call>();
  readonly sessions: Http2Session[] = [];
  /** Returns true if it has dealt with the call. */
  override: (call: Call) => unknown = () => false;
  port = 0;
  url = '';
  readonly #clock: ManualClock;
  readonly #links: Socket[] = [];
  readonly #history: { resource: string; line: string }[] = [];

  constructor(clock: ManualClock) {
    this.#clock = clock;
  }

  async start(t: TestContext, protocol: 'h2' | 'https' | 'http' = 'h2') {
    const server = { h2: createSecureServer, https: createHttp1Server, http: createPlainServer }[
      protocol
    ](TLS) as Server;
    server.on('request', (request, response) => this.#handle(request, response));
    server.on('session', (session) => this.sessions.push(session));
    const innerPort = await listen(t, server);
    const relay = createServer({ noDelay: true }, (outer) => {
      const inner = connect({ port: innerPort, host: '127.0.0.1', noDelay: true }).on('error', () =>
        outer.destroy(),
      );
      outer.pipe(inner).pipe(outer);
      this.#links.push(outer, inner);
    });
    this.port = await listen(t, relay);
    t.after(() => this.#links.forEach((socket) => socket.destroy()));
    this.url = `${protocol === 'http' ? 'http' : 'https'}://127.0.0.1:${this.port}`;
    return this;
  }

  /** Connections that are open now stay open, and pass nothing ever again. */
  blackHole() {
    for (const socket of this.#links) socket.unpipe();
  }

  add(resource: string, object: { metadata: object }) {
    const metadata = { ...object.metadata, resourceVersion: String(this.#version + 1) };
    const line = `${JSON.stringify({ type: 'ADDED', object: { ...object, metadata } })}\n`;
    this.objects[resource]!.push(object);
    this.#history.push({ resource, line });
    for (const watch of this.watches) if (watch.resource === resource) watch.response.write(line);
  }

  get #version() {
    return this.#history.length + 1;
  }

  #handle(request: Http2ServerRequest, response: Http2ServerResponse) {
    const { pathname, searchParams: query } = new URL(request.url, this.url);
    const call = { resource: pathname.split('/').pop()!, query, request, response };
    this.calls.push(call);
    if (this.override(call)) return;
    if (!query.has('watch')) {
      const metadata = { resourceVersion: String(this.#version) };
      return void response.end(JSON.stringify({ metadata, items: this.objects[call.resource] }));
    }
    response.write('\n');
    for (const { resource, line } of this.#history.slice(
      Number(query.get('resourceVersion')) - 1,
    )) {
      if (resource === call.resource) response.write(line);
    }
    this.watches.add(call);
    response.on('close', () => this.watches.delete(call));
    this.#clock.after(
      1000 * Number(query.get('timeoutSeconds')),
      () => this.watches.delete(call) && response.end(),
    );
  }
}

export function writeKubeconfig(
  server: string,
  user: object = { token: 'secret' },
  cluster: object = {},
) {
  const path = join(scratchFolder(), 'kubeconfig');
  const kubeconfig = {
    clusters: [
      {
        name: 'c',
        cluster: { server, 'certificate-authority-data': cert.toString('base64'), ...cluster },
      },
    ],
    users: [{ name: 'u', user }],
    contexts: [{ name: 'x', context: { cluster: 'c', user: 'u' } }],
    'current-context': 'x',
  };
  writeFileSync(path, JSON.stringify(kubeconfig));
  return path;
}

const STEP_MS = 100;
const ROUND_TRIPS_PER_STEP = 4;

/** A mock, and the means to run a source against it in simulated time over real sockets. */
export async function mockWorld(t: TestContext, protocol?: 'h2' | 'https' | 'http') {
  const clock = new ManualClock();
  const api = await new MockApi(clock).start(t, protocol);
  const echo = connect(
    await listen(
      t,
      createServer((socket) => socket.pipe(socket)),
    ),
    '127.0.0.1',
  );
  t.after(() => echo.destroy());

  /** Time passes only as fast as the loopback device answers, however busy the machine is. */
  async function pass(ms: number, stepMs = STEP_MS) {
    for (let passed = 0; passed < ms; passed += stepMs) {
      for (let trip = 0; trip < ROUND_TRIPS_PER_STEP; trip++) {
        echo.write('.');
        await once(echo, 'data');
      }
      await clock.advance(stepMs);
    }
  }

  /** Passes time until the condition holds, and fails if that takes longer than `ms`. */
  async function within(ms: number, condition: () => unknown) {
    for (const start = clock.now(); !condition(); await pass(STEP_MS)) {
      if (clock.now() - start >= ms) throw new Error(`not within ${ms} ms: ${String(condition)}`);
    }
  }

  async function open({
    kubeconfig = writeKubeconfig(api.url),
    masters = [] as string[],
    stateDir = scratchFolder(),
    checkPeriodMs = undefined as number | undefined,
    allowExternalIPs = true,
  } = {}) {
    const parts = sourceParts();
    const config = { kind: 'api', kubeconfig, masters, qps: 5, burst: 10, checkPeriodMs } as const;
    const source = await openSource(
      { source: config, nodeName: 'node-a', stateDir, allowExternalIPs },
      parts,
      clock,
    );
    t.after(() => source.stop());
    const listed = () => within(5000, () => parts.store.completeness === 'complete');
    return { ...parts, source, listed };
  }
  return { clock, api, pass, within, open };
}
