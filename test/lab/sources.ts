// Where the proxies learn about Services: an API server, or a folder of manifests.
import { renameSync, rmSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { dump } from 'js-yaml';
import { SANDBOX_ADDRESS } from './addresses.ts';
import { pathOf } from './kube/client.ts';
import type { ControlPlane } from './kube/control-plane.ts';
import type { ApiObject } from './kube/objects.ts';
import { scratchDirectory } from './sandbox.ts';

export interface LabSource {
  /** What a proxy must be told to read from here. */
  readonly flags: readonly string[];
  apply(object: ApiObject): Promise<void>;
  delete(object: ApiObject): Promise<void>;
  close(): Promise<void>;
}

export class ApiSource implements LabSource {
  readonly flags: readonly string[];
  readonly plane: ControlPlane;
  readonly #borrowed: boolean;
  readonly #applied = new Map<string, ApiObject>();

  /** A borrowed control plane is emptied at the end rather than stopped. */
  constructor(plane: ControlPlane, borrowed: boolean) {
    this.plane = plane;
    this.#borrowed = borrowed;
    this.flags = [
      `--kubeconfig=${plane.kubeconfig(`https://${SANDBOX_ADDRESS.IPv4}:${plane.port}`)}`,
    ];
  }

  async apply(object: ApiObject): Promise<void> {
    await this.plane.api.apply(object);
    this.#applied.set(pathOf(object), object);
  }

  async delete(object: ApiObject): Promise<void> {
    await this.plane.api.delete(object);
    this.#applied.delete(pathOf(object));
  }

  async close(): Promise<void> {
    if (!this.#borrowed) return this.plane.stop();
    await Promise.all([...this.#applied.values()].map((object) => this.delete(object)));
  }
}

/** One YAML file for each object. */
export class ManifestSource implements LabSource {
  readonly directory = scratchDirectory('manifests');
  readonly flags = [`--manifests=${this.directory}`];
  readonly #draft = join(scratchDirectory('drafts'), 'object.yaml');

  async apply(object: ApiObject): Promise<void> {
    writeFileSync(this.#draft, dump(object, { noRefs: true, skipInvalid: true }));
    renameSync(this.#draft, this.fileOf(object));
  }

  async delete(object: ApiObject): Promise<void> {
    rmSync(this.fileOf(object));
  }

  async close(): Promise<void> {
    rmSync(this.directory, { recursive: true, force: true });
  }

  fileOf({ kind, metadata }: ApiObject): string {
    const parts = [kind.toLowerCase(), metadata.namespace, metadata.name, 'yaml'];
    return join(this.directory, parts.filter(Boolean).join('.'));
  }
}
