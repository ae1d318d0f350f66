import { readFile, realpath, stat } from 'node:fs/promises';

const POLL_MS = 1000;

/**
 * Calls back once the file has been edited or replaced. As with kube-proxy, the swap of a link by
 * which a ConfigMap volume is updated does not count: a mistake in it would stop every agent at once.
 */
export async function watchConfigFile(path: string, onChange: () => void): Promise<void> {
  if (!(await stat(path)).isFile()) return;
  const target = await realpath(path);
  const original = await readFile(target);
  const timer = setInterval(() => {
    readFile(target).then(
      (content) => {
        // An editor empties the file before it writes.
        if (content.length === 0 || content.equals(original)) return;
        clearInterval(timer);
        onChange();
      },
      () => undefined,
    );
  }, POLL_MS).unref();
}
