import { createReadStream } from 'node:fs';
import { buffer } from 'node:stream/consumers';
import { HoldfastError, messageOf } from '../errors.ts';
import { type ConfigFile, parseConfigFile } from './config-file.ts';
import { decodeText } from './text.ts';

/** The most that a ConfigMap can hold. A real file has about 2 KiB. */
const MAX_BYTES = 1024 * 1024;

/** Each further file is merged over those before it. */
export async function readConfigFile(path: string, ...overrides: string[]): Promise<ConfigFile> {
  let file = parseConfigFile(path, await readText(path));
  for (const name of overrides) file = parseConfigFile(name, await readText(name), file);
  return file;
}

async function readText(path: string): Promise<string> {
  const bytes = await buffer(createReadStream(path, { end: MAX_BYTES })).catch((cause: unknown) => {
    throw new HoldfastError('bad-input', `cannot read --config ${path}: ${messageOf(cause)}`, {
      cause,
    });
  });
  if (bytes.length > MAX_BYTES) {
    throw new HoldfastError('bad-input', `${path}: larger than the 1 MiB allowed for --config`);
  }
  return decodeText(bytes);
}
