import { MAX_OBJECT_BYTES } from '../lines.ts';
import { DecodeError, parseJson } from './errors.ts';

const [QUOTE, BACKSLASH, COMMA] = [0x22, 0x5c, 0x2c];
const [OPEN_BRACE, CLOSE_BRACE, OPEN_BRACKET, CLOSE_BRACKET] = [0x7b, 0x7d, 0x5b, 0x5d];

/** The list is at depth 1 and its one array, `items`, at depth 2. */
const ITEMS_DEPTH = 2;
/** How the API server begins each item but the first. */
const NEXT_ITEM = Buffer.from(',{"metadata":');

/**
 * Takes a Kubernetes list in chunks and hands over each item as soon as it has arrived, so that
 * the whole list is never in memory. It only finds where items end; `JSON.parse` does the rest.
 */
export class ListParser {
  readonly #onItem: (item: unknown) => void;
  /** Everything but the items. */
  readonly #envelope: Buffer[] = [];
  /** The start of an item that continues in the next chunk. */
  #partial: Buffer[] = [];
  #heldBytes = 0;
  #depth = 0;
  #inItems = false;
  #inString = false;
  /** Whether the last chunk ended with a backslash that escapes this one's first byte. */
  #escaped = false;

  constructor(onItem: (item: unknown) => void) {
    this.#onItem = onItem;
  }

  push(chunk: Buffer): void {
    const { length } = chunk;
    let depth = this.#depth;
    let inString = this.#inString;
    let start = 0;
    let maySkip = true;
    let at = Number(this.#escaped);
    while (at < length) {
      if (inString) {
        while (at < length && chunk[at] !== QUOTE) at += chunk[at] === BACKSLASH ? 2 : 1;
        if (at >= length) break;
        inString = false;
        at++;
        continue;
      }
      const byte = chunk[at++];
      if (byte === QUOTE) inString = true;
      else if (byte === OPEN_BRACE || byte === OPEN_BRACKET) {
        depth++;
        if (depth === ITEMS_DEPTH && byte === OPEN_BRACKET) {
          this.#hold(this.#envelope, chunk.subarray(start, at));
          this.#inItems = true;
        } else if (depth === ITEMS_DEPTH + 1 && this.#inItems) start = at - 1;
      } else if (byte === CLOSE_BRACE || byte === CLOSE_BRACKET) {
        depth--;
        if (depth === ITEMS_DEPTH && this.#inItems) {
          this.#finishItem(chunk.subarray(start, at));
          if (maySkip) at = this.#parseRun(chunk, at);
          maySkip = false;
        } else if (depth < ITEMS_DEPTH && this.#inItems) {
          this.#inItems = false;
          start = at - 1;
        }
      }
    }
    if (!this.#inItems) this.#hold(this.#envelope, chunk.subarray(start));
    else if (depth > ITEMS_DEPTH) this.#hold(this.#partial, chunk.subarray(start));
    this.#depth = depth;
    this.#inString = inString;
    this.#escaped = at > length;
  }

  /** The list without its items. Throws if it was cut short. */
  end(): unknown {
    if (this.#depth !== 0) throw new Error('the list was cut short');
    return parseJson(Buffer.concat(this.#envelope).toString());
  }

  /**
   * Parses, without scanning, all items from `from` up to the chunk's last `NEXT_ITEM`, and returns
   * where they end. If that marker was not really between two items, the parse fails harmlessly.
   */
  #parseRun(chunk: Buffer, from: number): number {
    const to = chunk.lastIndexOf(NEXT_ITEM);
    if (to <= from || chunk[from] !== COMMA) return from;
    let items: unknown[];
    try {
      items = JSON.parse(`[${chunk.toString('utf8', from + 1, to)}]`) as unknown[];
    } catch {
      return from;
    }
    for (const item of items) this.#onItem(item);
    return to;
  }

  #hold(pieces: Buffer[], piece: Buffer): void {
    pieces.push(piece);
    this.#heldBytes += piece.length;
    if (this.#heldBytes > MAX_OBJECT_BYTES) {
      throw new DecodeError(`an object is larger than ${MAX_OBJECT_BYTES / 2 ** 20} MiB`);
    }
  }

  #finishItem(last: Buffer): void {
    const bytes = this.#partial.length > 0 ? Buffer.concat([...this.#partial, last]) : last;
    this.#partial = [];
    this.#heldBytes = 0;
    this.#onItem(parseJson(bytes.toString()));
  }
}
