import { print, printJson } from '../../cli/output.ts';
import { definePluginCommand } from '../command.ts';

/** The bundler fills this in, since the plugin travels without package.json. */
declare const PLUGIN_VERSION: string;

export default definePluginCommand({
  flags: {},
  run: ({ flags }) =>
    flags.output === 'json'
      ? printJson({ version: PLUGIN_VERSION })
      : print(`kubectl-holdfast ${PLUGIN_VERSION}`),
});
