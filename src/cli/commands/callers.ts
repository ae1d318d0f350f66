import { period } from '../../config/values.ts';
import { countCallers } from '../../diagnose/callers.ts';
import { defineCommand, JSON_FLAG } from '../command.ts';
import { print, printRows, toJson, warn } from '../output.ts';

export default defineCommand({
  flags: {
    interval: { type: period, default: 5000, short: 'i', help: 'How long to count' },
    ...JSON_FLAG,
  },
  args: [{ name: '[NAMESPACE/]NAME' }],
  details: `Counts the connections that enter the Service on this node, by the client's address. Works while the
agent is down. "kubectl holdfast callers" adds up every node's counts, and names the pods.`,

  async run({ flags, args: [service] }) {
    const report = await countCallers(flags['bpf-root'], { service }, flags.interval);
    if (flags.json) return print(toJson(report));
    if (report.lost > 0) warn(`the counts may be short by up to ${report.lost}`);
    await printRows(
      report.callers.toSorted((a, b) => b.connections - a.connections),
      {
        CLIENT: (row) => row.address,
        OPEN: (row) => row.open,
        NEW: (row) => row.connections,
        REFUSED: (row) => row.refused,
        UNANSWERED: (row) => row.unanswered,
        DROPPED: (row) => row.dropped,
      },
      flags,
    );
  },
});
