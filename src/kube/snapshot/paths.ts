// What the sources keep in the state folder.
import { readdir, rm } from 'node:fs/promises';
import { join } from 'node:path';

export const SNAPSHOT_FILE = 'snapshot.jsonl.gz';
export const MANIFEST_COPIES = 'manifests';
/** A file has this suffix while it is being written. */
export const DRAFT_SUFFIX = '.new';

/** For `uninstall`: a later installation must not start from this one's Services. */
export async function removeSnapshots(stateDir: string): Promise<void> {
  for (const name of [SNAPSHOT_FILE, SNAPSHOT_FILE + DRAFT_SUFFIX]) {
    await rm(join(stateDir, name), { force: true });
  }
  // Only the copies: the folder may double as the one given to --manifests.
  const folder = join(stateDir, MANIFEST_COPIES);
  for (const name of await readdir(folder).catch(() => [])) {
    if (/\.gz(\.new)?$/.test(name)) await rm(join(folder, name), { force: true });
  }
}
