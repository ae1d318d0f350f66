// Release 0.1.0, built from the project's history.
import { existsSync, mkdirSync, renameSync, rmSync, symlinkSync } from 'node:fs';
import { join } from 'node:path';
import { type Command, run } from '../process.ts';
import { PROJECT_ROOT } from '../sandbox.ts';

const COMMIT = '2c5435e';

/** Builds it once, under .cache. */
export async function installRelease(): Promise<Command> {
  const root = join(PROJECT_ROOT, '.cache/releases', COMMIT);
  if (!existsSync(root)) {
    const staging = `${root}.staging`;
    const archive = join(staging, 'source.tar');
    rmSync(staging, { recursive: true, force: true });
    mkdirSync(staging, { recursive: true });
    await run(['git', '-C', PROJECT_ROOT, 'archive', `--output=${archive}`, COMMIT]);
    await run(['tar', '-xf', archive, '-C', staging]);
    symlinkSync(join(PROJECT_ROOT, 'node_modules'), join(staging, 'node_modules'));
    await run(['npm', '--prefix', staging, 'run', 'build']);
    renameSync(staging, root);
  }
  return [process.execPath, join(root, 'dist/cli/main.js')];
}
