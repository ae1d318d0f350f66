import { PinnedDatapath } from '../../datapath/loader/pinned.ts';
import { countFlows } from '../../datapath/observe/counters.ts';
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
        if (name === 'flows') {
          // Flows are kept in pages, which would tell a reader nothing.
          const [entries, { maxFlows }] = [countFlows(pinned.tables), pinned.manifest];
          return { name, id, type, keySize, valueSize, entries, maxEntries: maxFlows };
        }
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
