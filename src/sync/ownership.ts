import type { ObjectKey } from '../kube/objects.ts';
import type { PortId } from '../model/proxied-port.ts';
import type { MapCache } from './map-cache.ts';

/** Which Service each port and schedule id belongs to. Ids are hashes, so the maps cannot say. */
export class Ownership {
  readonly #idsOf = new Map<ObjectKey, PortId[]>();
  readonly #ownerOf = new Map<PortId, ObjectKey>();

  ownerOf(id: PortId): ObjectKey | undefined {
    return this.#ownerOf.get(id);
  }

  idsOf(key: ObjectKey): readonly PortId[] {
    return this.#idsOf.get(key) ?? [];
  }

  /** Call it before the first write, so that a plan that fails half way leaks nothing. */
  own(key: ObjectKey, id: PortId): void {
    if (this.#ownerOf.has(id)) return;
    this.#ownerOf.set(id, key);
    const ids = this.#idsOf.get(key);
    if (ids) ids.push(id);
    else this.#idsOf.set(key, [id]);
  }

  /** Forgets those of a Service's ids that have no entry in the tables. */
  prune(key: ObjectKey, cache: MapCache): void {
    const ids = this.idsOf(key);
    const gone = ids.filter((id) => !cache.port(id));
    if (gone.length === 0) return;
    for (const id of gone) this.#ownerOf.delete(id);
    const kept = ids.filter((id) => cache.port(id));
    if (kept.length > 0) this.#idsOf.set(key, kept);
    else this.#idsOf.delete(key);
  }
}
