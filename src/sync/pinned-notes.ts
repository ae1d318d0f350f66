import { mkdirSync, rmSync } from 'node:fs';
import { join } from 'node:path';
import { namesIn, PinFolder, readNote, writeNote } from '../datapath/bpf/pins.ts';
import type { Notes } from './health-checks.ts';

/** The folder `health` among the pins. An uninstall removes it with the rest. */
export function pinnedNotes(bpfRoot: string): Notes {
  const folder = join(new PinFolder(bpfRoot).path, 'health');
  return {
    names: () => namesIn(folder),
    read: (name) => readNote(join(folder, name)),
    write(name, content) {
      if (content === undefined) {
        rmSync(join(folder, name), { force: true });
        return;
      }
      mkdirSync(folder, { recursive: true, mode: 0o700 });
      writeNote(join(folder, name), content);
    },
  };
}
