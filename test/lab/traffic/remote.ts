import { join } from 'node:path';
import { buildSync } from 'esbuild';
import type { Namespace } from '../namespace.ts';
import type { Daemon } from '../process.ts';
import { PROJECT_ROOT, scratchDirectory } from '../sandbox.ts';
import type { Call, Calls, Reply } from './worker.ts';

let bundle: string | undefined;

/** Compiled once, so that each worker starts as fast as bare Node. */
function workerScript(): string {
  if (bundle === undefined) {
    bundle = join(scratchDirectory('worker'), 'worker.cjs');
    const entryPoints = [join(PROJECT_ROOT, 'test/lab/traffic/worker.ts')];
    buildSync({ entryPoints, outfile: bundle, bundle: true, platform: 'node' });
  }
  return bundle;
}

/** The test's end of a worker. */
export class RemoteWorker {
  readonly #daemon: Daemon;
  readonly #waiting = new Map<number, (reply: Reply) => void>();
  #calls = 0;

  constructor(namespace: Namespace) {
    const name = `${namespace.name}-worker`;
    this.#daemon = namespace.spawn([process.execPath, workerScript()], { name, ipc: true });
    this.#daemon.child.on('message', (reply: Reply) => this.#waiting.get(reply.id)?.(reply));
    this.#daemon.child.on('exit', () => {
      const error = `it has ended\n${this.#daemon.output()}`;
      for (const [id, settle] of this.#waiting) settle({ id, error });
    });
  }

  async call<M extends keyof Calls>(
    method: M,
    ...args: Parameters<Calls[M]>
  ): Promise<Awaited<ReturnType<Calls[M]>>> {
    const id = ++this.#calls;
    const { result, error } = await new Promise<Reply>((resolve) => {
      this.#waiting.set(id, resolve);
      this.#keepAliveWhileWaiting();
      this.#daemon.child.send({ id, method, args } satisfies Call, (failure) => {
        if (failure) resolve({ id, error: failure.message });
      });
    });
    this.#waiting.delete(id);
    this.#keepAliveWhileWaiting();
    if (error !== undefined) throw new Error(`${this.#daemon.name}, ${method}: ${error}`);
    return result as Awaited<ReturnType<Calls[M]>>;
  }

  #keepAliveWhileWaiting(): void {
    const { child } = this.#daemon;
    for (const handle of [child, child.channel]) {
      if (this.#waiting.size > 0) handle?.ref();
      else handle?.unref();
    }
  }
}
