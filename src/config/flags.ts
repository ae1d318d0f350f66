// Command-line flags in the syntax of Go's pflag, which kube-proxy's users have in their manifests.
import { HoldfastError } from '../errors.ts';
import type { ValueType } from './values.ts';

export interface Flag<T = unknown> {
  readonly type: ValueType<T>;
  readonly help: string;
  readonly default?: T;
  readonly short?: string;
  /** The heading it is listed under in `--help`. */
  readonly group?: string;
  readonly hidden?: boolean;
}

/** Flags by their long name, without the dashes. */
export type Flags = Readonly<Record<string, Flag>>;

type ValueOf<F extends Flag> = F['type'] extends ValueType<infer T> ? T : never;

/** The flags that were on the command line. */
export type GivenFlags<S extends Flags> = { -readonly [Name in keyof S]?: ValueOf<S[Name]> };

export type FlagValues<S extends Flags> = {
  readonly [Name in keyof S]:
    ValueOf<S[Name]> | ('default' extends keyof S[Name] ? never : undefined);
};

export function parseFlags<S extends Flags>(
  flags: S,
  argv: readonly string[],
): { given: GivenFlags<S>; args: string[] } {
  const given: Record<string, unknown> = {};
  const args: string[] = [];
  const pending = [...argv];

  for (let word = pending.shift(); word !== undefined; word = pending.shift()) {
    if (word === '--') {
      args.push(...pending.splice(0));
    } else if (!word.startsWith('-') || word === '-') {
      args.push(word);
    } else {
      const { name, flag, attached } = findFlag(flags, word);
      const text = attached ?? flag.type.implied ?? pending.shift();
      if (text === undefined) {
        throw new HoldfastError('usage', `--${name} needs a value: ${flag.type.expected}`);
      }
      given[name] = flag.type.parse(text, given[name]);
      if (given[name] === undefined) {
        throw new HoldfastError('usage', wrongValue(`--${name}`, text, flag.type.expected));
      }
    }
  }
  return { given: given as GivenFlags<S>, args };
}

export function withDefaults<S extends Flags>(flags: S, given: GivenFlags<S>): FlagValues<S> {
  const defaults = Object.entries(flags).map(([name, flag]) => [name, flag.default]);
  return { ...Object.fromEntries(defaults), ...given } as FlagValues<S>;
}

export function wrongValue(where: string, value: unknown, expected: string): string {
  return `${where}: ${JSON.stringify(value)} is not valid: expected ${expected}`;
}

/** " Did you mean ...?" when a candidate is a slip of the finger away, or else nothing. */
export function suggestion(word: string, candidates: readonly string[]): string {
  const near = candidates.find(
    (candidate) => Math.abs(candidate.length - word.length) <= 2 && isNear(word, candidate, 2),
  );
  return near === undefined ? '' : `. Did you mean ${near}?`;
}

function isNear(a: string, b: string, edits: number): boolean {
  if (a === '' || b === '') return a.length + b.length <= edits;
  const [restA, restB] = [a.slice(1), b.slice(1)];
  if (a[0] === b[0]) return isNear(restA, restB, edits);
  const left = edits - 1;
  return (
    left >= 0 && (isNear(restA, restB, left) || isNear(restA, b, left) || isNear(a, restB, left))
  );
}

function findFlag(flags: Flags, word: string): { name: string; flag: Flag; attached?: string } {
  const [, dashes, spelled = '', attached] =
    /^(--)([^=]*)(?:=(.*))?$/s.exec(word) ?? /^(-)(.)(?:=?(.+))?$/s.exec(word) ?? [];
  const entry = Object.entries(flags).find(([name, flag]) =>
    dashes === '--' ? name === spelled.replaceAll('_', '-') : flag.short === spelled,
  );
  if (entry) return { name: entry[0], flag: entry[1], attached };

  const unknown = word.replace(/=.*/s, '');
  const known = Object.keys(flags).map((name) => `--${name}`);
  const hint = unknown.length > 4 ? suggestion(unknown, known) : '';
  throw new HoldfastError('usage', `unknown flag ${unknown}${hint}`);
}
