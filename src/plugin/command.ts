import type { Command } from '../cli/command.ts';
import type { Flags, FlagValues } from '../config/flags.ts';
import { boolean, integer, oneOf, path, period, text } from '../config/values.ts';

export const KUBECTL_FLAGS = {
  kubeconfig: {
    type: path('FILE'),
    help: 'The kubeconfig; $KUBECONFIG or ~/.kube/config by default',
  },
  context: { type: text('NAME'), help: 'The context of the kubeconfig to use' },
  namespace: { type: text('NAME'), short: 'n', help: "The namespace; the context's by default" },
  'agent-namespace': {
    type: text('NAME'),
    help: "Where Holdfast's pods run (default kube-system)",
  },
  'request-timeout': {
    type: period,
    default: 15_000,
    help: 'How long to wait for the API server, or for one agent',
  },
  output: { type: oneOf('json', 'wide'), short: 'o', help: 'Print JSON, or more detail' },
  help: { type: boolean, short: 'h', help: 'Show this help' },
} as const satisfies Flags;

export type KubectlFlags = FlagValues<typeof KUBECTL_FLAGS>;

/** For a command that asks many nodes. */
export const FLEET_FLAGS = {
  selector: { type: text('LABELS'), short: 'l', help: 'Only the nodes with these labels' },
  parallel: { type: integer(1, 1000), default: 50, help: 'How many nodes to ask at once' },
} as const satisfies Flags;

export function definePluginCommand<const S extends Flags>(
  command: Command<S, typeof KUBECTL_FLAGS>,
): Command<S, typeof KUBECTL_FLAGS> {
  return command;
}
