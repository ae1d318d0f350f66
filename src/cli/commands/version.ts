import { VERSION } from '../../version.ts';
import { defineCommand, JSON_FLAG } from '../command.ts';
import { print, printJson } from '../output.ts';

export default defineCommand({
  flags: JSON_FLAG,
  run: ({ flags }) =>
    flags.json
      ? printJson({ version: VERSION, node: process.versions.node })
      : print(`holdfast ${VERSION}`),
});
