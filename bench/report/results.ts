// The figures of the latest run of each measure, as kept in bench/results.json.
import { existsSync, readFileSync, writeFileSync } from 'node:fs';
import type { Contender } from '../contenders.ts';

export interface Cell {
  samples: number[];
  /** The proxy was stopped before it had finished, so the true figure is higher. */
  capped?: true;
}

export type Row = Partial<Record<Contender, Cell>>;

export interface Run {
  readonly machine: string;
  readonly rows: Record<string, Row>;
}

export type Results = Record<string, Run | undefined>;

const FILE = new URL('../results.json', import.meta.url);

export function loadResults(): Results {
  return existsSync(FILE) ? (JSON.parse(readFileSync(FILE, 'utf8')) as Results) : {};
}

export function saveResults(results: Results): void {
  writeFileSync(FILE, `${JSON.stringify(results)}\n`);
}

export function median(values: readonly number[]): number {
  const sorted = values.toSorted((a, b) => a - b);
  const middle = sorted.slice(Math.ceil(sorted.length / 2) - 1, Math.floor(sorted.length / 2) + 1);
  return middle.reduce((sum, value) => sum + value) / middle.length;
}

/** The bounds of the middle half; of three values or fewer, the least and the most. */
export function quartiles(values: readonly number[]): [number, number] {
  const sorted = values.toSorted((a, b) => a - b);
  const outer = Math.floor(sorted.length / 4);
  return [sorted[outer] ?? NaN, sorted.at(-1 - outer) ?? NaN];
}

/** Three significant digits, or more where there are more before the point. */
export function figure(value: number): string {
  const digits = value >= 1000 ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: 3 };
  return value.toLocaleString('en-US', digits);
}
