// The map `tags`, which tells the programs each backend's tag, and the ids that tags are made from.
import { randomInt } from 'node:crypto';
import { TagBits } from '../../datapath/maps/layout.gen.ts';
import type { Tables } from '../../datapath/maps/table.ts';
import type { PortId } from '../../model/proxied-port.ts';
import { type Tagged, tagIdOf, tagOf } from './nft-plan.ts';

const FIRST_ID = tagIdOf(TagBits.DROP) + 1;
const ID_LIMIT = tagIdOf(TagBits.PREFIX + TagBits.MASQUERADE);

export type PortTag = readonly [port: PortId, tagged: Tagged];

export interface TagStore {
  readonly tables: Pick<Tables, 'tags'>;
  reserve(need: { tags: number }): Promise<void>;
}

export class Tags {
  readonly #store: TagStore;
  readonly #inUse = new Uint8Array(ID_LIMIT / 8);
  #count = 0;
  /** A connected socket keeps its tag after the backend has gone, so ids are reused last. */
  #next = randomInt(FIRST_ID, ID_LIMIT);

  constructor(store: TagStore) {
    this.#store = store;
  }

  /** Starts afresh from what the map holds. Entries that make no sense are deleted. */
  async adopt(): Promise<Map<PortId, Tagged[]>> {
    const { tags } = this.#store.tables;
    const found = new Map<PortId, Tagged[]>();
    this.#inUse.fill(0);
    this.#count = 0;
    for await (const batch of tags.batches()) {
      for (const { key, value, intact } of batch) {
        const tagId = tagIdOf(value.priority);
        const isValid = Number.isInteger(tagId) && tagId >= FIRST_ID && tagId < ID_LIMIT;
        if (!intact || !isValid || !this.#claim(tagId)) {
          tags.delete([key]);
          continue;
        }
        const ofPort = found.get(key.id) ?? [];
        ofPort.push({ address: key.address, port: key.port, tagId });
        found.set(key.id, ofPort);
      }
    }
    return found;
  }

  /** Whether the map still has as many entries as were written. */
  async looksWhole(): Promise<boolean> {
    const expected = this.#count;
    return (await this.#store.tables.tags.map.count()) === expected || this.#count !== expected;
  }

  newId(): number {
    if (this.#count >= ID_LIMIT - FIRST_ID) throw new Error('every tag is in use');
    do this.#next = this.#next + 1 < ID_LIMIT ? this.#next + 1 : FIRST_ID;
    while (!this.#claim(this.#next));
    return this.#next;
  }

  /** `expected` is about how many there will be in the end, so that the map grows only once. */
  async write(added: readonly PortTag[], expected: number): Promise<void> {
    if (added.length === 0) return;
    if (this.#count > this.#store.tables.tags.capacity) {
      await this.#store.reserve({ tags: Math.max(this.#count, expected) });
    }
    this.#store.tables.tags.write(
      added.map(([id, { address, port, tagId }]) => ({
        key: { id, address, port },
        value: { priority: tagOf(tagId) },
      })),
    );
  }

  delete(removed: readonly PortTag[]): void {
    if (removed.length === 0) return;
    this.#store.tables.tags.delete(
      removed.map(([id, { address, port }]) => ({ id, address, port })),
    );
    for (const [, { tagId }] of removed) {
      this.#inUse[tagId >> 3] = (this.#inUse[tagId >> 3] ?? 0) & ~(1 << (tagId & 7));
    }
    this.#count -= removed.length;
  }

  #claim(id: number): boolean {
    const [byte, bit] = [this.#inUse[id >> 3] ?? 0, 1 << (id & 7)];
    if (byte & bit) return false;
    this.#inUse[id >> 3] = byte | bit;
    this.#count++;
    return true;
  }
}
