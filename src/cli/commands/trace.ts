import { boolean, integer, period } from '../../config/values.ts';
import { readTrace, type TraceBatch, type TraceRow } from '../../datapath/observe/trace.ts';
import { defineCommand, JSON_FLAG } from '../command.ts';
import { untilStopped } from '../hang-up.ts';
import { alignRows, type Columns, print, toJson } from '../output.ts';
import { CONVERSATION_COLUMNS, TRAFFIC_FILTERS } from '../traffic.ts';

const COLUMNS: Columns<TraceRow> = {
  TIME: ({ time }) => time.toISOString().slice(11, -1),
  OUTCOME: ({ outcome }) =>
    outcome.startsWith('drop-') ? { text: outcome, style: 'red' } : outcome,
  ...CONVERSATION_COLUMNS,
};
/** Lines are printed as they come, so the columns start wide enough for most. */
const WIDTHS = [12, 23, 24, 5, 21, 21];

export default defineCommand({
  flags: {
    ...TRAFFIC_FILTERS,
    drops: { type: boolean, help: 'Only drops and rejections' },
    count: { type: integer(1), short: 'c', help: 'Stop after this many events' },
    for: { type: period, help: 'Stop after this long' },
    ...JSON_FLAG,
  },
  details: `Prints the datapath's decisions and drops as they happen, with times in UTC; packets of a known flow
make no event. Works while the agent is down. Several can run at once, and each ends when nothing
is left to read its output. With --json, each line is one object.

Examples:
  holdfast trace --drops
  holdfast trace --service default/web --address 10.244.1.7`,

  async run({ flags }) {
    const signal = untilStopped(flags.for);
    const filter = { ...flags, protocol: flags.proto, onlyDrops: flags.drops };
    const show = flags.json ? showJson : tablePrinter();

    let left = flags.count ?? Infinity;
    for await (const batch of readTrace(flags['bpf-root'], filter, signal)) {
      await show({ ...batch, events: batch.events.slice(0, left) });
      left -= batch.events.length;
      if (left <= 0) break;
    }
  },
});

async function showJson({ events, lost, pausedSeconds }: TraceBatch): Promise<void> {
  const lines = [...events, ...(lost > 0 || pausedSeconds > 0 ? [{ lost, pausedSeconds }] : [])];
  if (lines.length > 0) await print(lines.map(toJson).join('\n'));
  else process.stderr.write('Tracing.\n');
}

function tablePrinter(): (batch: TraceBatch) => Promise<void> {
  const widths = [...WIDTHS];
  const heading = [Object.keys(COLUMNS).map((text) => ({ text, style: 'bold' as const }))];
  return async ({ events, lost, pausedSeconds }) => {
    const rows = events.map((event) => Object.values(COLUMNS).map((cell) => cell(event)));
    const lines = [...heading.splice(0), ...rows];
    if (lines.length > 0) await print(alignRows(lines, widths));
    if (lost > 0) await print(`(${lost} events were lost: they came faster than they were read)`);
    if (pausedSeconds > 0) {
      await print(`(tracing was off for ${pausedSeconds.toFixed(1)}s: the output was not read)`);
    }
  };
}
