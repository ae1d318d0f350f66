import { HoldfastError } from '../errors.ts';

/** The size of `sun_path`, less its final zero. Node would cut a longer path short in silence. */
const MAX_BYTES = 107;

export function checkSocketPath(path: string): void {
  if (Buffer.byteLength(path) <= MAX_BYTES) return;
  throw new HoldfastError(
    'usage',
    `--api-socket: a socket's path may have ${MAX_BYTES} bytes at most`,
  );
}
