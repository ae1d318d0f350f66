import type { CommandEntry } from './command.ts';

/** Help and shell completion are made from this table. A command is loaded only to be used. */
export const COMMANDS: readonly CommandEntry[] = [
  {
    name: 'cleanup kube-proxy',
    summary: 'Remove what kube-proxy has left on this node',
    load: () => import('./commands/cleanup-kube-proxy.ts'),
  },
  {
    name: 'completion',
    summary: 'Print a completion script for bash or zsh',
    load: () => import('./commands/completion.ts'),
  },
  {
    name: 'version',
    summary: 'Print the version',
    load: () => import('./commands/version.ts'),
  },
  {
    name: '__complete',
    summary: 'Print the words that can follow the given ones',
    hidden: true,
    load: () => import('./commands/complete.ts'),
  },
];
