// The map `tags`, which tells the programs each backend's tag, and the numbers that tags are made from.
import { randomInt } from 'node:crypto';
import { TagBits } from '../../datapath/maps/layout.gen.ts';
import type { Tables } from '../../datapath/maps/table.ts';
import { BLOCK_SIZE } from '../../datapath/netfilter/fallback.ts';
import type { PortId } from '../../model/proxied-port.ts';
import type { Tagged, TagSource } from './nft-plan.ts';

const TAG_STEP = TagBits.BAND_MASK + 1;
const TAGS_PER_BLOCK = BLOCK_SIZE / TAG_STEP;
/** Block 0 holds the tags of `TagBits`. */
const BLOCKS = TagBits.MASQUERADE / BLOCK_SIZE;

export type PortTag = readonly [port: PortId, tagged: Tagged];

export interface TagStore {
  readonly tables: Pick<Tables, 'tags'>;
  reserve(need: { tags: number }): Promise<void>;
}

/** A connected socket keeps its tag after the backend has gone, so blocks are reused last. */
export class Tags implements TagSource {
  readonly #store: TagStore;
  /** For each block, a bit for each tag that is in use. */
  readonly #inUse = new Uint16Array(BLOCKS);
  /** For each block, the first tag that it has never given out. */
  readonly #unused = new Uint8Array(BLOCKS);
  #count = 0;
  #lastBlock = randomInt(1, BLOCKS);

  constructor(store: TagStore) {
    this.#store = store;
  }

  /** Starts afresh from what the map holds. Entries that make no sense are deleted. */
  async adopt(): Promise<Map<PortId, Tagged[]>> {
    const { tags } = this.#store.tables;
    const found = new Map<PortId, Tagged[]>();
    this.#inUse.fill(0);
    this.#unused.fill(TAGS_PER_BLOCK);
    this.#count = 0;
    for await (const batch of tags.batches()) {
      for (const { key, value, intact } of batch) {
        const [block] = placeOf(value.priority);
        const isValid = value.priority % TAG_STEP === 0 && block > 0 && block < BLOCKS;
        if (!intact || !isValid || !this.#claim(value.priority)) {
          tags.delete([key]);
          continue;
        }
        const ofPort = found.get(key.id) ?? [];
        ofPort.push({ address: key.address, port: key.port, tag: value.priority });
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

  newTag(neighbours: readonly Tagged[], mayReuse: boolean): number {
    const freeIn = (block: number): number | undefined => {
      const unused = this.#unused[block] ?? 0;
      if (unused < TAGS_PER_BLOCK) return unused;
      const free = ~(this.#inUse[block] ?? 0) & (2 ** TAGS_PER_BLOCK - 1);
      return mayReuse && free ? Math.log2(free & -free) : undefined;
    };
    const neighbour = neighbours.findLast(({ tag }) => freeIn(placeOf(tag)[0]) !== undefined);
    const block = neighbour ? placeOf(neighbour.tag)[0] : this.#open();
    return this.#take(block, freeIn(block) ?? 0);
  }

  newBlock(): number {
    return this.#take(this.#open(), 0);
  }

  /** `expected` is about how many there will be in the end, so that the map grows only once. */
  async write(added: readonly PortTag[], expected: number): Promise<void> {
    if (added.length === 0) return;
    if (this.#count > this.#store.tables.tags.capacity) {
      await this.#store.reserve({ tags: Math.max(this.#count, expected) });
    }
    this.#store.tables.tags.write(
      added.map(([id, { address, port, tag }]) => ({
        key: { id, address, port },
        value: { priority: tag },
      })),
    );
  }

  delete(removed: readonly PortTag[]): void {
    if (removed.length === 0) return;
    this.#store.tables.tags.delete(
      removed.map(([id, { address, port }]) => ({ id, address, port })),
    );
    for (const [, { tag }] of removed) {
      const [block, bit] = placeOf(tag);
      this.#inUse[block] = (this.#inUse[block] ?? 0) & ~bit;
    }
    this.#count -= removed.length;
  }

  #open(): number {
    for (let tried = 1; tried < BLOCKS; tried++) {
      this.#lastBlock = (this.#lastBlock % (BLOCKS - 1)) + 1;
      if (this.#inUse[this.#lastBlock]) continue;
      this.#unused[this.#lastBlock] = 0;
      return this.#lastBlock;
    }
    throw new Error('every block of tags is in use');
  }

  #take(block: number, nth: number): number {
    this.#unused[block] = Math.max(this.#unused[block] ?? 0, nth + 1);
    const tag = TagBits.PREFIX + block * BLOCK_SIZE + nth * TAG_STEP;
    this.#claim(tag);
    return tag;
  }

  #claim(tag: number): boolean {
    const [block, bit] = placeOf(tag);
    const bits = this.#inUse[block] ?? 0;
    if (bits & bit) return false;
    this.#inUse[block] = bits | bit;
    this.#count++;
    return true;
  }
}

function placeOf(tag: number): [block: number, bit: number] {
  return [Math.floor((tag - TagBits.PREFIX) / BLOCK_SIZE), 1 << ((tag % BLOCK_SIZE) / TAG_STEP)];
}
