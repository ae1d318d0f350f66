import { PinnedDatapath } from '../../datapath/loader/pinned.ts';
import { isListable } from '../../datapath/observe/dump.ts';
import { defineCommand, JSON_FLAG } from '../command.ts';
import { printRows } from '../output.ts';

export default defineCommand({
  flags: JSON_FLAG,
  details: `Reads the pins, so it works while the agent is down. ID is the one that bpftool takes.`,

  async run({ flags }) {
    const pinned = new PinnedDatapath(flags['bpf-root']);
    const rows = await Promise.all(
      pinned.manifest.maps.map(async (name) => {
        const map = pinned.map(name);
        const { id, type, keySize, valueSize, maxEntries } = map.info;
        const entries = isListable(type) ? await map.count() : undefined;
        return { name, id, type, keySize, valueSize, entries, maxEntries };
      }),
    );
    await printRows(
      rows,
      {
        NAME: (row) => row.name,
        ID: (row) => row.id,
        TYPE: (row) => row.type,
        KEY: (row) => `${row.keySize}B`,
        VALUE: (row) => `${row.valueSize}B`,
        ENTRIES: (row) => row.entries,
        MAX: (row) => row.maxEntries,
      },
      flags,
    );
  },
});
