import { availableParallelism, cpus, release } from 'node:os';
import type { Contender, Measure } from './measure.ts';

export type Samples = ReadonlyMap<Contender, readonly number[]>;

/** A Markdown table of medians and ranges, with ratios to kube-proxy's better mode. */
export function report({ title, unit, method }: Measure, samples: Samples): string {
  const rivals = [...samples].filter(([{ proxy }]) => proxy !== 'holdfast');
  const reference = Math.min(...rivals.map(([, values]) => median(values)));
  const rows = [...samples].map(([{ name }, values]) => [
    name,
    median(values).toFixed(0),
    `${Math.min(...values).toFixed(0)}-${Math.max(...values).toFixed(0)}`,
    rivals.length > 0 ? `${(reference / median(values)).toFixed(2)}x` : '',
  ]);
  const header = ['Proxy', `Median, ${unit}`, 'Range', 'Less than kube-proxy by'];
  const machine = `${cpus()[0]?.model}, ${availableParallelism()} cores, Linux ${release()}.`;
  return [`## ${title}`, table(header, rows), method, machine].join('\n\n');
}

function median(values: readonly number[]): number {
  const sorted = values.toSorted((a, b) => a - b);
  const middle = sorted.slice(Math.ceil(sorted.length / 2) - 1, Math.floor(sorted.length / 2) + 1);
  return middle.reduce((sum, value) => sum + value) / middle.length;
}

function table(header: string[], rows: string[][]): string {
  const widths = header.map((_, i) =>
    Math.max(...[header, ...rows].map((row) => row[i]?.length ?? 0)),
  );
  const line = (cells: string[]): string =>
    `| ${cells.map((cell, i) => cell.padEnd(widths[i] ?? 0)).join(' | ')} |`;
  return [header, widths.map((width) => '-'.repeat(width)), ...rows].map(line).join('\n');
}
