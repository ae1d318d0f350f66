import { closeSync } from 'node:fs';
import { addon } from './addon.ts';

/** Owns the descriptor of a map, a program or a link. */
export class Handle {
  #fd: number | undefined;

  constructor(fd: number) {
    this.#fd = fd;
  }

  get fd(): number {
    // The number may belong to another file by now.
    if (this.#fd === undefined) throw new Error('a BPF object was used after it was closed');
    return this.#fd;
  }

  pin(path: string): void {
    addon.pin(this.fd, path);
  }

  close(): void {
    if (this.#fd !== undefined) closeSync(this.#fd);
    this.#fd = undefined;
  }
}
