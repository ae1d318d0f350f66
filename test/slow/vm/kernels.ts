import { prepare } from '../outside.ts';

/** Holds a folder for each series, with `vmlinuz`, `initrd` and `lib/modules`. */
export const KERNELS = prepare(new URL('fetch-kernels.sh', import.meta.url), 'kernels');
