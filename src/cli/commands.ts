import { type CommandEntry, GLOBAL_FLAGS, type CliProgram } from './command.ts';

/** Help and shell completion are made from this table. A command is loaded only to be used. */
const COMMANDS: readonly CommandEntry[] = [
  {
    name: 'agent',
    summary: "Watch the cluster's Services and keep this node's datapath up to date",
    async load() {
      (await import('../agent/v8.ts')).tuneV8();
      return import('./commands/agent.ts');
    },
  },
  {
    name: 'status',
    summary: 'Say whether the agent is ready, and what it is working with',
    load: () => import('./commands/status.ts'),
  },
  {
    name: 'explain',
    summary: 'Say what would become of a connection, and why',
    load: () => import('./commands/explain.ts'),
  },
  {
    name: 'service list',
    summary: 'List the Services that this node proxies',
    load: () => import('./commands/service-list.ts'),
  },
  {
    name: 'service show',
    summary: "Show a Service's frontends and endpoints",
    load: () => import('./commands/service-show.ts'),
  },
  {
    name: 'flow list',
    summary: 'List the connections in the flow table',
    load: () => import('./commands/flow-list.ts'),
  },
  {
    name: 'trace',
    summary: "Print the datapath's decisions and drops as they happen",
    load: () => import('./commands/trace.ts'),
  },
  {
    name: 'top',
    summary: 'Show live traffic for each Service and backend',
    load: () => import('./commands/top.ts'),
  },
  {
    name: 'callers',
    summary: "Count a Service's new connections and failures by client",
    load: () => import('./commands/callers.ts'),
  },
  {
    name: 'probe send',
    summary: 'Try one connection, as a pod or the node, and show the way it took',
    load: () => import('./commands/probe-send.ts'),
  },
  {
    name: 'probe watch',
    summary: 'Show the way that a probe from another node takes through this one',
    load: () => import('./commands/probe-watch.ts'),
  },
  {
    name: 'probe resolve',
    summary: 'Ask a name server for a name, as a pod or the node',
    load: () => import('./commands/probe-resolve.ts'),
  },
  {
    name: 'map list',
    summary: 'List the pinned maps',
    load: () => import('./commands/map-list.ts'),
  },
  {
    name: 'map dump',
    summary: "Print a map's entries, decoded",
    load: () => import('./commands/map-dump.ts'),
  },
  {
    name: 'map lookup',
    summary: 'Print the entries of a map that match a key',
    load: () => import('./commands/map-lookup.ts'),
  },
  {
    name: 'prog list',
    summary: 'List the pinned programs',
    load: () => import('./commands/prog-list.ts'),
  },
  {
    name: 'link list',
    summary: 'List where programs are attached',
    load: () => import('./commands/link-list.ts'),
  },
  {
    name: 'doctor',
    summary: 'Check this node, before or after installing, and say how to fix what is wrong',
    load: () => import('./commands/doctor.ts'),
  },
  {
    name: 'cleanup kube-proxy',
    summary: 'Remove what kube-proxy has left on this node',
    load: () => import('./commands/cleanup-kube-proxy.ts'),
  },
  {
    name: 'uninstall',
    summary: 'Hand Services back to kube-proxy, and remove Holdfast from this node',
    load: () => import('./commands/uninstall.ts'),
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

export const HOLDFAST: CliProgram = {
  name: 'holdfast',
  about: 'Holdfast serves Kubernetes Services with eBPF, in place of kube-proxy.',
  flags: GLOBAL_FLAGS,
  commands: COMMANDS,
};
