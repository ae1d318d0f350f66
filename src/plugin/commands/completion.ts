import { print } from '../../cli/output.ts';
import { definePluginCommand } from '../command.ts';

export default definePluginCommand({
  flags: {},
  details: `kubectl 1.26 or later looks for it on the PATH, whatever the shell.

Example:
  kubectl holdfast completion >~/bin/kubectl_complete-holdfast
  chmod +x ~/bin/kubectl_complete-holdfast`,
  run: () => print('#!/bin/sh\nexec kubectl-holdfast __complete -- "$@"'),
});
