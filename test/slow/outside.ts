import { execFileSync } from 'node:child_process';
import { resolve } from 'node:path';
import { fileURLToPath } from 'node:url';

const ROOT = fileURLToPath(new URL('../..', import.meta.url));

/**
 * Runs a script that fills a folder, by default under .cache, and returns the folder. Such scripts download
 * packages, which the sandbox cannot: import the caller before the lab.
 */
export function prepare(script, name) {
  const directory = resolve(ROOT, '.cache', name);
  if (process.env.HOLDFAST_SANDBOX === undefined) {
    // In a mount namespace of its own, so that nothing it mounts outlives it.
    execFileSync('unshare', ['--mount', 'sh', fileURLToPath(script), directory], {
      env: { ...process.env, PATH: `${process.env.PATH}:/usr/sbin:${ROOT}/.cache/tools/bin` },
      stdio: 'pipe',
      encoding: 'utf8',
      maxBuffer: Infinity,
    });
  }
  return directory;
}
