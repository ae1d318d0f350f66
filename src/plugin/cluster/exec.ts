// Runs a program in a pod, as `kubectl exec` does. No shell reads its arguments.
import type { EventEmitter } from 'node:events';
import type { RequestOptions } from 'node:https';
import { type Readable, Writable } from 'node:stream';
import type { V1Status } from '@kubernetes/client-node';
import type { KubeConfig } from '@kubernetes/client-node/dist/config.js';
import { Exec } from '@kubernetes/client-node/dist/exec.js';
import { formatDuration } from '../../config/duration.ts';

const MAX_OUTPUT_BYTES = 32 << 20;

export interface Container {
  readonly namespace: string;
  readonly pod: string;
  readonly container: string;
}

export interface ExecOptions {
  readonly timeoutMs: number;
  readonly stdin?: Readable | undefined;
  /** For a program that first says that it has started. `timeoutMs` applies to that wait too. */
  readonly onStart?: (() => void) | undefined;
  /** Added to `timeoutMs`, for the time that the program is meant to take. */
  readonly workMs?: number;
}

export interface ExecResult {
  readonly status: number;
  readonly stdout: string;
  readonly stderr: string;
}

type Socket = EventEmitter & { terminate(): void };

/** Fails if the program could not be run to its end in time, and leaves no connection open. */
export async function exec(
  config: KubeConfig,
  { namespace, pod, container }: Container,
  command: readonly string[],
  { timeoutMs, workMs = 0, stdin, onStart }: ExecOptions,
): Promise<ExecResult> {
  const ending = new AbortController();
  let timer: NodeJS.Timeout | undefined;
  const [stdout, stderr]: [Buffer[], Buffer[]] = [[], []];

  const status = await new Promise<V1Status>((resolve, reject) => {
    const fail = (why: string): void => reject(new Error(why));
    const allow = (ms: number): void => {
      clearTimeout(timer);
      timer = setTimeout(fail, ms, `no answer in ${formatDuration(ms)}`);
    };
    allow(onStart ? timeoutMs : timeoutMs + workMs);
    const noteStart = (): void => {
      if (!onStart || stdout.length !== 1) return;
      allow(timeoutMs + workMs);
      onStart();
    };
    let bytes = 0;
    const into = (chunks: Buffer[], notify?: () => void): Writable =>
      new Writable({
        write(chunk: Buffer, _encoding, done) {
          if ((bytes += chunk.length) > MAX_OUTPUT_BYTES) fail('its answer is too long');
          else chunks.push(chunk);
          notify?.();
          done();
        },
      }).on('error', reject);

    const client = new Exec(withSignal(config, ending.signal));
    const streams = [into(stdout, noteStart), into(stderr), stdin ?? null] as const;
    const opening = client.exec(
      namespace,
      pod,
      container,
      [...command],
      ...streams,
      false,
      resolve,
    ) as Promise<Socket>;
    opening.then(
      (socket) => {
        socket.on('close', () => fail('the connection closed before it had answered'));
        ending.signal.addEventListener('abort', () => socket.terminate());
      },
      // What the WebSocket fails with is an event, and no Error.
      (event: unknown) => fail(explainRefusal((event as { message: string }).message)),
    );
  }).finally(() => {
    clearTimeout(timer);
    ending.abort();
  });

  const code = status.details?.causes?.find(({ reason }) => reason === 'ExitCode')?.message;
  if (status.status !== 'Success' && code === undefined) throw new Error(status.message);
  return {
    status: Number(code ?? 0),
    stdout: Buffer.concat(stdout).toString(),
    stderr: Buffer.concat(stderr).toString(),
  };
}

/** `Exec` has no way to give up on a handshake, but it takes its request's options from here. */
function withSignal(config: KubeConfig, signal: AbortSignal): KubeConfig {
  return Object.assign(Object.create(config) as KubeConfig, {
    applyToHTTPSOptions: (options: RequestOptions) =>
      config.applyToHTTPSOptions(Object.assign(options, { signal })),
  });
}

function explainRefusal(message: string): string {
  const [, code] = /^Unexpected server response: (\d+)/.exec(message) ?? [];
  if (code === undefined) return message;
  if (code === '403')
    return 'you may not exec into its pod: that needs get and create on pods/exec';
  return `the API server could not exec into its pod (HTTP ${code})`;
}
