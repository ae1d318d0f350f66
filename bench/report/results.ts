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

/** These time nothing but CPU work, which a busy host can only slow down. */
const BY_BEST_ROUND = ['forwarding', 'sockets'];

/** The one number that stands for a cell in ratios and charts. */
export function summarise(measure: string, row: string, { samples }: Cell): number {
  if (!BY_BEST_ROUND.includes(measure)) return median(samples);
  return row.endsWith('/s') ? Math.max(...samples) : Math.min(...samples);
}

/** Three significant digits, or more where there are more before the point. */
export function figure(value: number): string {
  const digits = value >= 1000 ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: 3 };
  return value.toLocaleString('en-US', digits);
}
