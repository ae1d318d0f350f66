import type { PortName } from '../maps/layout.gen.ts';
import type { Tables } from '../maps/table.ts';

const CACHE_LIMIT = 1 << 16;

/** Says which Service port an id stands for. An id is a hash of the name, so answers never change. */
export class Names {
  readonly #table: Tables['names'];
  readonly #known = new Map<bigint, PortName | undefined>();

  constructor({ names }: Tables) {
    this.#table = names;
  }

  /** Undefined for the id zero, and once the Service has been deleted. */
  of(id: bigint): PortName | undefined {
    if (id === 0n || this.#known.has(id)) return this.#known.get(id);
    const name = this.#table.get({ id });
    if (this.#known.size >= CACHE_LIMIT) this.#known.clear();
    this.#known.set(id, name);
    return name;
  }
}
