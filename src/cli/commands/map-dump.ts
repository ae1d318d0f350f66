import { PinnedDatapath } from '../../datapath/loader/pinned.ts';
import { dumpMap } from '../../datapath/observe/dump.ts';
import { defineCommand, JSON_FLAG } from '../command.ts';
import { columnsOf, MAP_NAME } from '../map-rows.ts';
import { printRows } from '../output.ts';

export default defineCommand({
  flags: JSON_FLAG,
  args: [MAP_NAME],
  details: `Reads the pins, so it works while the agent is down. "holdfast map list" gives the names.
Entries come in the kernel's order.

Examples:
  holdfast map dump services
  holdfast map dump counters --json`,

  async run({ flags, args: [name = ''] }) {
    await printRows(dumpMap(new PinnedDatapath(flags['bpf-root']), name), columnsOf(name), flags);
  },
});
