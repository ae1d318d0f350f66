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
  readonly among: (...all: Contender[]) => Contender[];
  /** Adds a sample. A row's name ends in its unit. */
  readonly record: (row: string, contender: Contender, value: number, capped?: boolean) => void;
}

/** Throws rather than record a figure for work that was not done. */
export type Measure = (session: Session) => Promise<void>;

/** Contenders take turns in each round, so that a change in the machine's speed hits all alike. */
export function* turns(session: Session, ...all: Contender[]): Generator<Contender> {
  for (let round = 0; round < session.rounds; round++) yield* session.among(...all);
}

/** Builds one of the benchmark's C programs, and returns its path. */
export async function compile(source: string): Promise<string> {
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
