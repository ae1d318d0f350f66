import { isDeepStrictEqual } from 'node:util';
import type { Logger } from 'pino';
import type { ObjectKey } from '../objects.ts';
import type { Collection } from '../store.ts';
import { keyOf, trim, type Trimmer } from '../trim/common.ts';

export interface Keyed {
  readonly key: ObjectKey;
}

/** A list in the making. Nothing reaches the store until it is known to be whole. */
export interface Draft {
  readonly add: (raw: unknown) => void;
  /** The keys at which the list and the store disagree. */
  differences(): ObjectKey[];
  commit(): void;
}

/** Takes the raw objects of one resource into the store. `put` and `delete` return the key. */
export interface Mirror {
  readonly size: number;
  put(raw: unknown): ObjectKey;
  delete(raw: unknown): ObjectKey;
  draft(): Draft;
}

export class CollectionMirror<T extends Keyed> implements Mirror {
  readonly #collection: Collection<T>;
  readonly #trimmer: Trimmer<T>;
  readonly #log: Logger;
  /** What has been said about each bad object, so as to say it once. */
  readonly #complaints = new Map<ObjectKey, string>();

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
    this.#complaints.delete(key);
    this.#collection.delete(key);
    return key;
  }

  draft(): Draft {
    const collection = this.#collection;
    const listed = new Map<ObjectKey, T>();
    const unseenComplaints = new Set(this.#complaints.keys());
    return {
      add: (raw) => {
        const key = keyOfRaw(raw);
        const object = this.#read(key, raw);
        const known = collection.get(key);
        unseenComplaints.delete(key);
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
        for (const key of unseenComplaints) this.#complaints.delete(key);
        collection.replace(listed);
      },
    };
  }

  /** An object that cannot be read at all keeps its last readable form. */
  #read(key: ObjectKey, raw: unknown): T | undefined {
    const { object, errors } = trim(raw, this.#trimmer);
    const problem = errors[0]?.message;
    if (problem === undefined) {
      this.#complaints.delete(key);
      return object;
    }
    if (this.#complaints.get(key) !== problem) {
      this.#complaints.set(key, problem);
      const outcome = object ? 'Leaving out part of an object' : 'Ignoring a change to an object';
      this.#log.warn({ object: key, problem }, outcome);
    }
    return object ?? this.#collection.get(key);
  }
}

function keyOfRaw(raw: unknown): ObjectKey {
  return trim(raw, keyOf).object ?? '(no name)';
}
