import { join } from 'node:path';
import { PROJECT_ROOT, run, scratchDirectory } from '../test/lab/index.ts';
import type { Network } from '../test/lab/networks/index.ts';
import type { Contender } from './contenders.ts';

/** What a measure is given. */
export interface Session {
  readonly rounds: number;
  readonly networks: readonly Network[];
  /** How long a proxy may take over one step before it is recorded as capped. */
  readonly capSeconds: number;
  /** Those of `all` that were asked for. */
  readonly among: <T extends Contender>(...all: T[]) => T[];
  /** Adds a sample. A row's name ends in its unit. */
  readonly record: (row: string, contender: Contender, value: number, capped?: boolean) => void;
}

/** Throws rather than record a figure for work that was not done. */
export type Measure = (session: Session) => Promise<void>;

/** By row, what takes one sample. */
export type Trials = Readonly<Record<string, () => Promise<number>>>;

const TURNS_PER_ROUND = 7;

/**
 * A shared host changes speed from one second to the next. So all contenders stand ready at once and
 * take short turns, and their nth samples of a row can be compared.
 */
export async function inTurns(
  { rounds, record }: Session,
  label: string,
  contenders: ReadonlyMap<Contender, Trials>,
): Promise<void> {
  const rows = new Set([...contenders.values()].flatMap(Object.keys));
  const order = [...contenders];
  for (let turn = 0; turn < rounds * TURNS_PER_ROUND; turn++) {
    for (const row of rows) {
      for (const [contender, { [row]: trial }] of order) {
        if (trial) record(`${label}: ${row}`, contender, await trial());
      }
    }
    // No contender always follows the same other, or always starts a row.
    order.push(...order.splice(0, 1));
  }
}

const programs = new Map<string, Promise<string>>();

/** Builds one of the benchmark's C programs, once, and returns its path. */
export function compile(source: string): Promise<string> {
  const program = programs.get(source) ?? build(source);
  programs.set(source, program);
  return program;
}

async function build(source: string): Promise<string> {
  const program = join(scratchDirectory('bench'), 'program');
  const path = join(PROJECT_ROOT, 'bench', source);
  const multiarch = (await run(['gcc', '-print-multiarch'])).trim();
  const compiler = source.endsWith('.bpf.c')
    ? ['clang-19', '-target', 'bpf', '-c', '-idirafter', `/usr/include/${multiarch}`]
    : ['gcc'];
  await run([...compiler, '-O2', '-Wall', '-Wextra', '-Werror', '-o', program, path]);
  return program;
}

export function grouped(count: number): string {
  return count.toLocaleString('en-US');
}
