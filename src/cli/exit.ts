import { inspect } from 'node:util';
import { type ErrorCode, HoldfastError } from '../errors.ts';
import { printableLines } from '../printable.ts';

/** 1 is kept for a command that worked and found a fault, as `doctor` does. */
const EXIT_STATUS: Readonly<Record<ErrorCode, number>> = {
  usage: 2,
  'bad-input': 3,
  environment: 4,
  kernel: 5,
  conflict: 6,
  unavailable: 7,
  'not-found': 8,
};
/** EX_SOFTWARE, from sysexits.h. */
const INTERNAL_ERROR = 70;

/** Ends the process with one message. Only an error that nobody foresaw shows its stack. */
export function exitWith(error: unknown): never {
  const expected = error instanceof HoldfastError;
  const message = expected ? error.message : `internal error, please report it: ${inspect(error)}`;
  process.stderr.write(`holdfast: ${printableLines(message)}\n`);
  process.exit(expected ? EXIT_STATUS[error.code] : INTERNAL_ERROR);
}
