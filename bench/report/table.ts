import { type Contender, CONTENDERS } from '../contenders.ts';
import { type Cell, figure, median, quartiles, type Run } from './results.ts';

export function markdownTable(
  header: readonly string[],
  rows: readonly (readonly string[])[],
): string {
  const widths = header.map((_, i) =>
    Math.max(...[header, ...rows].map((row) => row[i]?.length ?? 0)),
  );
  const line = (cells: readonly string[]): string =>
    `| ${cells.map((cell, i) => cell.padEnd(widths[i] ?? 0)).join(' | ')} |`;
  return [header, widths.map((width) => '-'.repeat(width)), ...rows].map(line).join('\n');
}

export function contendersIn({ rows }: Run): Contender[] {
  const all = Object.keys(CONTENDERS) as Contender[];
  return all.filter((contender) => Object.values(rows).some((row) => row[contender]));
}

/** Medians, each with the range of the middle half. */
export function tableOf(run: Run): string {
  const contenders = contendersIn(run);
  const rows = Object.entries(run.rows).map(([name, row]) => [
    name,
    ...contenders.map((each) => describe(row[each])),
  ]);
  return markdownTable(['Measure', ...contenders.map((each) => CONTENDERS[each].label)], rows);
}

function describe(cell: Cell | undefined): string {
  if (!cell) return '';
  const middle = figure(median(cell.samples));
  if (cell.capped) return `over ${middle} (capped)`;
  const [least, most] = quartiles(cell.samples).map(figure);
  return least === most ? middle : `${middle} (${least}–${most})`;
}
