// What commands print. Everything waits for a slow reader, so a long listing takes constant memory.
import { once } from 'node:events';
import { printable } from '../printable.ts';

const STYLES = { bold: 1, dim: 2, red: 31, green: 32, yellow: 33 } as const;
export type Style = keyof typeof STYLES;

export type Cell = string | number | bigint | undefined | { text: string; style: Style };

/** Column headings, each with the way to get its cell from a row. */
export type Columns<Row> = Readonly<Record<string, (row: Row) => Cell>>;

type Rows<Row> = Iterable<Row> | AsyncIterable<Row>;

/** Rows are aligned and written this many at a time. */
const BATCH_ROWS = 1000;

/** Prints a line as it is: pass text from outside through `printable` or `paint` first. */
export async function print(text: string): Promise<void> {
  if (!process.stdout.write(`${text}\n`)) await once(process.stdout, 'drain');
}

/** A remark for the person, on standard error so that it never spoils the data. */
export function warn(text: string): void {
  process.stderr.write(`holdfast: ${printable(text)}\n`);
}

/** Escapes the text, and colours it if a terminal that wants colour is reading. */
export function paint(style: Style, text: string): string {
  const coloured = process.stdout.isTTY && !process.env.NO_COLOR && process.env.TERM !== 'dumb';
  return coloured ? `\x1b[${STYLES[style]}m${printable(text)}\x1b[0m` : printable(text);
}

/** A count of failures, which stands out unless it is zero. */
export function failureCell(count: number | bigint): Cell {
  return count > 0 ? { text: String(count), style: 'red' } : 0;
}

/** One line of JSON. A bigint becomes a number while that is exact, and a string after that. */
export function toJson(value: unknown): string {
  return printable(JSON.stringify(value, replaceBigint));
}

export async function printJson(value: unknown): Promise<void> {
  await print(JSON.stringify(value, replaceBigint, 2).split('\n').map(printable).join('\n'));
}

/** A table, or with `json` an array of the rows themselves, one to a line. */
export async function printRows<Row>(
  rows: Rows<Row>,
  columns: Columns<Row>,
  options: { readonly json: boolean },
): Promise<void> {
  await (options.json ? printJsonArray(rows) : printTable(rows, columns));
}

/** Pads cells into columns. `widths` grows to fit, and carries the layout from call to call. */
export function alignRows(rows: readonly (readonly Cell[])[], widths: number[] = []): string {
  for (const row of rows) {
    row.forEach((cell, i) => (widths[i] = Math.max(widths[i] ?? 0, plainText(cell).length)));
  }
  const render = (cell: Cell, i: number): string => {
    const plain = plainText(cell);
    const padding = ' '.repeat((widths[i] ?? 0) - plain.length);
    return (typeof cell === 'object' ? paint(cell.style, plain) : plain) + padding;
  };
  return rows.map((row) => row.map(render).join('  ').trimEnd()).join('\n');
}

async function printTable<Row>(rows: Rows<Row>, columns: Columns<Row>): Promise<void> {
  const getters = Object.values(columns);
  const widths: number[] = [];
  let lines: Cell[][] = [Object.keys(columns).map((text) => ({ text, style: 'bold' }))];
  for await (const row of rows) {
    lines.push(getters.map((get) => get(row)));
    if (lines.length < BATCH_ROWS) continue;
    await print(alignRows(lines, widths));
    lines = [];
  }
  if (lines.length > 0) await print(alignRows(lines, widths));
}

async function printJsonArray<Row>(rows: Rows<Row>): Promise<void> {
  const lines = ['['];
  let held: string | undefined;
  for await (const row of rows) {
    if (held !== undefined) lines.push(`${held},`);
    held = `  ${toJson(row)}`;
    if (lines.length >= BATCH_ROWS) await print(lines.splice(0).join('\n'));
  }
  await print(held === undefined ? '[]' : [...lines, held, ']'].join('\n'));
}

function plainText(cell: Cell): string {
  return printable(String((typeof cell === 'object' ? cell.text : cell) ?? '')) || '-';
}

function replaceBigint(_key: string, value: unknown): unknown {
  if (typeof value !== 'bigint') return value;
  return Number.isSafeInteger(Number(value)) ? Number(value) : String(value);
}
