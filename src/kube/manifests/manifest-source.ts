import { type FSWatcher, watch } from 'node:fs';
import { resolve } from 'node:path';
import { isDeepStrictEqual } from 'node:util';
import { Gauge } from 'prom-client';
import { HoldfastError, messageOf } from '../../errors.ts';
import { sleep } from '../clock.ts';
import type { SourceContext } from '../context.ts';
import type { Source, SourceStatus } from '../source.ts';
import { ManifestFiles } from './files.ts';
import { listFolder } from './folder.ts';

/** Catches what inotify cannot see: a link's target, a network mount, a replaced folder. */
const POLL_MS = 1000;
/** How long the folder must be still before it is read. Editors save in several steps. */
const SETTLE_MS = 50;
/** One file that never comes to rest must not hold up the others for ever. */
const MAX_SETTLE_ROUNDS = 20;
/** Bounds the rate of scans when something else in the folder is written all the time. */
const COALESCE_MS = 20;
const STALE_AFTER_MS = 10_000;

export async function openManifestSource(folder: string, context: SourceContext): Promise<Source> {
  const directory = resolve(folder);
  await listFolder(directory).catch((cause: unknown) => {
    const message = `cannot read the folder given as --manifests: ${messageOf(cause)}`;
    throw new HoldfastError('bad-input', message, { cause });
  });
  return new ManifestSource(directory, context);
}

class ManifestSource implements Source {
  readonly #directory: string;
  readonly #context: SourceContext;
  readonly #files: ManifestFiles;
  readonly #running: Promise<void>;
  readonly #stopping = new AbortController();
  #wake = new AbortController();
  #checkedAt: number | undefined;
  #folderError: string | undefined;

  constructor(directory: string, context: SourceContext) {
    this.#directory = directory;
    this.#context = context;
    const files = new ManifestFiles(directory, context);
    this.#files = files;
    new Gauge({
      name: 'holdfast_broken_manifests',
      help: 'Manifest files that have an error.',
      registers: [context.registry],
      collect() {
        this.set(files.errors.length);
      },
    });
    this.#running = this.#run();
  }

  status(): SourceStatus {
    const now = this.#context.clock.now();
    const ageMs = this.#checkedAt === undefined ? undefined : now - this.#checkedAt;
    return {
      kind: 'manifests',
      location: this.#directory,
      ageMs,
      stale: ageMs === undefined || ageMs > STALE_AFTER_MS,
      reachable: ageMs !== undefined && this.#folderError === undefined,
      lastError: this.#folderError ?? this.#files.errors[0],
    };
  }

  report(): void {
    // There is no cluster to tell.
  }

  async stop(): Promise<void> {
    this.#stopping.abort();
    this.#wake.abort();
    await this.#running;
    await this.#files.close();
  }

  async #run(): Promise<void> {
    const { clock, store } = this.#context;
    let watcher: FSWatcher | undefined;
    while (!this.#stopping.signal.aborted) {
      this.#wake = new AbortController();
      // Watching afresh each round follows the path to whichever folder it now names.
      const previous = watcher;
      watcher = this.#watch();
      previous?.close();
      try {
        await this.#scan();
        this.#folderError = undefined;
        if (store.completeness === 'complete') this.#checkedAt = clock.now();
      } catch (error) {
        this.#folderError = `cannot read the manifests: ${messageOf(error)}`;
      }
      await sleep(clock, POLL_MS, this.#wake.signal);
      await sleep(clock, COALESCE_MS, this.#stopping.signal);
    }
    watcher?.close();
  }

  #watch(): FSWatcher | undefined {
    const wake = (): void => this.#wake.abort();
    try {
      return watch(this.#directory, wake).on('error', wake);
    } catch {
      return undefined; // Polling does the same job, only later.
    }
  }

  async #scan(): Promise<void> {
    const { clock, store } = this.#context;
    let listing = await listFolder(this.#directory);
    if (store.completeness !== 'partial' && this.#files.matches(listing)) return;
    for (let round = 1; ; round++) {
      const earlier = listing;
      await sleep(clock, SETTLE_MS, this.#stopping.signal);
      if (this.#stopping.signal.aborted) return;
      listing = await listFolder(this.#directory);
      if (isDeepStrictEqual(earlier, listing) || round === MAX_SETTLE_ROUNDS) {
        return this.#files.reload(earlier, listing);
      }
    }
  }
}
