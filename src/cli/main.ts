#!/usr/bin/env node
import { hasErrno, HoldfastError } from '../errors.ts';
import { COMMANDS } from './commands.ts';
import { dispatch } from './dispatch.ts';
import { exitWith } from './exit.ts';

process.on('uncaughtException', exitWith);
process.stdout.on('error', (error: Error) => {
  // The reader has seen enough, as with `| head`.
  if (hasErrno(error, 'EPIPE')) process.exit();
  exitWith(new HoldfastError('environment', `cannot write the output: ${error.message}`));
});
// An agent goes on serving when whatever collects its log has gone.
process.stderr.on('error', () => undefined);

await dispatch(COMMANDS, process.argv.slice(2)).catch(exitWith);
