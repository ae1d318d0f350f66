import { mkdtempSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { prepare } from '../outside.ts';

// Not in the checkout, where Node would find its node_modules. The sandbox inherits the variable.
process.env.HOLDFAST_INSTALLED ??= mkdtempSync(join(tmpdir(), 'holdfast-installed-'));

export const INSTALLED = prepare(
  new URL('install.sh', import.meta.url),
  process.env.HOLDFAST_INSTALLED,
);
