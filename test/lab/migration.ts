import { symlinkSync } from 'node:fs';
import { join } from 'node:path';
import type { LabNode } from './node.ts';
import { scratchDirectory } from './sandbox.ts';

/** Where kube-proxy can keep its rules on this kernel. */
export const MODES = ['iptables-legacy', 'iptables-nft', 'nftables'] as const;

/** Starts kube-proxy beside whatever the node runs. Its iptables back end is chosen through PATH. */
export async function startKubeProxy(
  node: LabNode,
  mode: (typeof MODES)[number],
  flags?: readonly string[],
): Promise<void> {
  const tools = scratchDirectory('iptables');
  const program = `/usr/sbin/xtables-${mode === 'iptables-legacy' ? 'legacy' : 'nft'}-multi`;
  for (const tool of ['iptables', 'ip6tables']) {
    for (const suffix of ['', '-save', '-restore'])
      symlinkSync(program, join(tools, tool + suffix));
  }
  node.kubeProxy.mode = mode === 'nftables' ? mode : 'iptables';
  const { PATH } = process.env;
  process.env.PATH = `${tools}:${PATH}`;
  node.kubeProxy.launch(flags);
  process.env.PATH = PATH;
  await node.kubeProxy.ready();
}
