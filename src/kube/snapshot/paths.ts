// What the sources keep in the state folder.
import { mkdir, readdir, readlink, rm, symlink } from 'node:fs/promises';
import { dirname, join, resolve } from 'node:path';

export const SNAPSHOT_FILE = 'snapshot.jsonl.gz';
export const MANIFEST_COPIES = 'manifests';
/** A file has this suffix while it is being written. */
export const DRAFT_SUFFIX = '.new';

/** Leaves a link to the state folder beside the API socket, which every command knows. */
export async function recordStateDir(stateDir: string, apiSocket: string): Promise<void> {
  await mkdir(dirname(apiSocket), { recursive: true });
  await rm(stateLink(apiSocket), { force: true });
  await symlink(resolve(stateDir), stateLink(apiSocket));
}

/** The state folder of the last agent, if one has run since the node booted. */
export function recordedStateDir(apiSocket: string): Promise<string | undefined> {
  return readlink(stateLink(apiSocket)).catch(() => undefined);
}

function stateLink(apiSocket: string): string {
  return `${apiSocket}.state-dir`;
}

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
