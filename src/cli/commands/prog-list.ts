import { uptime } from 'node:os';
import { PinnedDatapath } from '../../datapath/loader/pinned.ts';
import { defineCommand, JSON_FLAG } from '../command.ts';
import { printRows } from '../output.ts';

export default defineCommand({
  flags: JSON_FLAG,
  details: `Reads the pins, so it works while the agent is down. ID is the one that bpftool takes. TAG is the
kernel's hash of a program's instructions, and BUILD that of the object they all came from.`,

  async run({ flags }) {
    const pinned = new PinnedDatapath(flags['bpf-root']);
    const bootTimeMs = Date.now() - uptime() * 1000;
    const rows = pinned.manifest.programs.map((name) => {
      const { tag, loadedAtUptime, ...info } = pinned.programInfo(name);
      const loaded = new Date(bootTimeMs + loadedAtUptime * 1000)
        .toISOString()
        .replace(/\.\d+/, '');
      return { name, ...info, tag: tag.toString('hex'), build: pinned.manifest.build, loaded };
    });
    await printRows(
      rows,
      {
        NAME: (row) => row.name,
        ID: (row) => row.id,
        TYPE: (row) => row.type,
        TAG: (row) => row.tag,
        INSNS: (row) => row.instructions,
        BUILD: (row) => row.build,
        LOADED: (row) => row.loaded,
      },
      flags,
    );
  },
});
