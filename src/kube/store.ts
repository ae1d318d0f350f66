import { EventEmitter } from 'node:events';
import { isDeepStrictEqual } from 'node:util';
import type { EndpointSlice, Node, ObjectKey, Service } from './objects.ts';

/** The current objects of one kind. */
export class Collection<T extends { readonly key: ObjectKey }> {
  readonly #objects = new Map<ObjectKey, T>();
  readonly #onChange: (before: T | undefined, after: T | undefined) => void;

  constructor(onChange: (before: T | undefined, after: T | undefined) => void) {
    this.#onChange = onChange;
  }

  get size(): number {
    return this.#objects.size;
  }

  get(key: ObjectKey): T | undefined {
    return this.#objects.get(key);
  }

  values(): IterableIterator<T> {
    return this.#objects.values();
  }

  put(object: T): void {
    const before = this.#objects.get(object.key);
    if (isDeepStrictEqual(before, object)) return;
    this.#objects.set(object.key, object);
    this.#onChange(before, object);
  }

  delete(key: ObjectKey): void {
    const before = this.#objects.get(key);
    if (this.#objects.delete(key)) this.#onChange(before, undefined);
  }

  /** Makes the collection equal to a complete list. */
  replace(objects: ReadonlyMap<ObjectKey, T>): void {
    for (const key of this.#objects.keys()) if (!objects.has(key)) this.delete(key);
    for (const object of objects.values()) this.put(object);
  }
}

/**
 * How far the store's content can be trusted.
 * - `partial`: lists are still arriving; nothing may be programmed or removed.
 * - `snapshot`: whole but old; good for filling an empty datapath, never for changing a live one.
 * - `complete`: full lists have arrived from the source.
 */
export type Completeness = 'partial' | 'snapshot' | 'complete';

interface StoreEvents {
  /** The Service with this key, or one of its slices, changed. */
  service: [key: ObjectKey, kind: 'Service' | 'EndpointSlice'];
  node: [];
  completeness: [];
}

/** What the agent knows of the cluster. A source writes it; everything else reads it. */
export class ClusterStore extends EventEmitter<StoreEvents> {
  readonly #slicesByService = new Map<ObjectKey, readonly EndpointSlice[]>();
  #node: Node | undefined;
  #completeness: Completeness = 'partial';

  readonly services = new Collection<Service>((before, after) => {
    const service = after ?? before;
    if (service) this.emit('service', service.key, 'Service');
  });

  readonly slices = new Collection<EndpointSlice>((before, after) => {
    if (before) {
      const rest = this.slicesOf(before.serviceKey).filter((slice) => slice !== before);
      if (rest.length > 0) this.#slicesByService.set(before.serviceKey, rest);
      else this.#slicesByService.delete(before.serviceKey);
    }
    if (after)
      this.#slicesByService.set(after.serviceKey, [...this.slicesOf(after.serviceKey), after]);
    for (const key of new Set([before?.serviceKey, after?.serviceKey])) {
      if (key !== undefined) this.emit('service', key, 'EndpointSlice');
    }
  });

  slicesOf(serviceKey: ObjectKey): readonly EndpointSlice[] {
    return this.#slicesByService.get(serviceKey) ?? [];
  }

  get node(): Node | undefined {
    return this.#node;
  }

  set node(node: Node | undefined) {
    if (isDeepStrictEqual(this.#node, node)) return;
    this.#node = node;
    this.emit('node');
  }

  get completeness(): Completeness {
    return this.#completeness;
  }

  set completeness(completeness: Completeness) {
    if (this.#completeness === completeness) return;
    this.#completeness = completeness;
    this.emit('completeness');
  }
}
