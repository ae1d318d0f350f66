import { isDeepStrictEqual } from 'node:util';
import type { Logger } from 'pino';
import type { ObjectKey } from '../objects.ts';
import type { Collection } from '../store.ts';
import { keyOf, trim, type Trimmer } from '../trim/common.ts';

export interface Keyed {
  readonly key: ObjectKey;
}

/** A list that is still arriving. Nothing reaches the store before `commit`. */
export interface PendingList {
  readonly add: (raw: unknown) => void;
  /** The keys at which the list and the store disagree. */
  differences(): ObjectKey[];
  commit(): void;
}

/** Takes the raw objects of one resource into the store. `put` and `delete` return the key. */
export interface StoreWriter {
  readonly size: number;
  put(raw: unknown): ObjectKey;
  delete(raw: unknown): ObjectKey;
  beginList(): PendingList;
}

export class CollectionWriter<T extends Keyed> implements StoreWriter {
  readonly #collection: Collection<T>;
  readonly #trimmer: Trimmer<T>;
  readonly #log: Logger;
  /** The last warning about each bad object, so that it is logged once. */
  readonly #warned = new Map<ObjectKey, string>();

  constructor(collection: Collection<T>, trimmer: Trimmer<T>, log: Logger) {
    this.#collection = collection;
    this.#trimmer = trimmer;
    this.#log = log;
  }

  get size(): number {
    return this.#collection.size;
  }

  put(raw: unknown): ObjectKey {
    const key = keyOfRaw(raw);
    const object = this.#read(key, raw);
    if (object) this.#collection.put(object);
    else this.#collection.delete(key);
    return key;
  }

  delete(raw: unknown): ObjectKey {
    const key = keyOfRaw(raw);
    this.#warned.delete(key);
    this.#collection.delete(key);
    return key;
  }

  beginList(): PendingList {
    const collection = this.#collection;
    const listed = new Map<ObjectKey, T>();
    const unlisted = new Set(this.#warned.keys());
    return {
      add: (raw) => {
        const key = keyOfRaw(raw);
        const object = this.#read(key, raw);
        const known = collection.get(key);
        unlisted.delete(key);
        // Sharing what is unchanged keeps a second list from doubling the memory in use.
        if (known && isDeepStrictEqual(known, object)) listed.set(known.key, known);
        else if (object) listed.set(object.key, object);
      },
      differences: () => {
        const keys: ObjectKey[] = [];
        for (const [key, object] of listed) if (collection.get(key) !== object) keys.push(key);
        for (const { key } of collection.values()) if (!listed.has(key)) keys.push(key);
        return keys;
      },
      commit: () => {
        for (const key of unlisted) this.#warned.delete(key);
        collection.replace(listed);
      },
    };
  }

  /** An object that cannot be read at all keeps its last readable form. */
  #read(key: ObjectKey, raw: unknown): T | undefined {
    const { object, errors } = trim(raw, this.#trimmer);
    const problem = errors[0]?.message;
    if (problem === undefined) {
      this.#warned.delete(key);
      return object;
    }
    if (this.#warned.get(key) !== problem) {
      this.#warned.set(key, problem);
      const outcome = object ? 'Leaving out part of an object' : 'Ignoring a change to an object';
      this.#log.warn({ object: key, problem }, outcome);
    }
    return object ?? this.#collection.get(key);
  }
}

function keyOfRaw(raw: unknown): ObjectKey {
  return trim(raw, keyOf).object ?? '(no name)';
}
