const NEWLINE = 0x0a;

/** Far above the largest object that an API server stores (1.5 MiB by default). */
export const MAX_OBJECT_BYTES = 32 * 2 ** 20;

/** Splits a byte stream into lines, wherever its chunks happen to end. */
export class LineSplitter {
  readonly #maxBytes: number;
  #pending: Buffer[] = [];
  #pendingBytes = 0;

  constructor(maxBytes = MAX_OBJECT_BYTES) {
    this.#maxBytes = maxBytes;
  }

  /** True while a line has begun and not ended. */
  get midLine(): boolean {
    return this.#pendingBytes > 0;
  }

  /** The lines that this chunk completes, without blank ones. */
  push(chunk: Buffer): string[] {
    const end = chunk.lastIndexOf(NEWLINE) + 1;
    let lines: string[] = [];
    if (end > 0) {
      lines = Buffer.concat([...this.#pending, chunk.subarray(0, end)])
        .toString()
        .split('\n');
      this.#pending = [];
      this.#pendingBytes = 0;
    }
    this.#pending.push(chunk.subarray(end));
    this.#pendingBytes += chunk.length - end;
    if (this.#pendingBytes > this.#maxBytes) {
      throw new Error(`an object is larger than ${this.#maxBytes / 2 ** 20} MiB`);
    }
    return lines.filter((line) => line.trim() !== '');
  }
}
