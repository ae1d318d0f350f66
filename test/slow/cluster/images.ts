import { prepare } from '../outside.ts';

/** Archives of the shipped image, of kube-proxy's, and of one with only busybox. */
export const IMAGES = prepare(new URL('build-images.sh', import.meta.url), 'images');
