// Conditions that a test puts the lab under, and the kernel's own counts of what happened.
import type { TestContext } from 'node:test';
import type { Namespace } from '../namespace.ts';
import type { LabNode } from '../node.ts';

let tables = 0;

/** Gives the host a filter chain until the test ends. Returns a reader of the chain's counters. */
export async function addRules(
  t: TestContext,
  host: Namespace,
  hook: string,
  rules: string,
): Promise<() => Promise<number[]>> {
  const table = `test${++tables}`;
  await host.nft(
    `table inet ${table} {\nchain rules {\ntype filter hook ${hook} priority 0\n${rules}\n}\n}`,
  );
  t.after(() => host.nft(`delete table inet ${table}`));
  return async () => {
    const listing = await host.run(['nft', 'list', 'table', 'inet', table]);
    return [...listing.matchAll(/counter packets (\d+)/g)].map(([, packets]) => Number(packets));
  };
}

/**
 * Takes the network's rules away until the test ends. With no rule to ask for it, the kernel neither
 * tracks connections nor reassembles what it forwards.
 */
export async function stopConntrack(t: TestContext, nodes: readonly LabNode[]): Promise<void> {
  for (const node of nodes) {
    const rules = await node.run(['nft', 'list', 'table', 'inet', 'cni']);
    await node.nft('delete table inet cni');
    await node.run(['conntrack', '--flush']);
    t.after(() => node.nft(rules));
  }
}

/** The sum of the host's protocol counters whose names match, such as `/InCsumErrors$/`. */
export async function kernelCount(host: Namespace, names: RegExp): Promise<number> {
  const listing = await host.run(['nstat', '--ignore', '--noupdate', '--zeros', '--json']);
  const { kernel } = JSON.parse(listing) as { kernel: Record<string, number> };
  const counts = Object.entries(kernel).filter(([name]) => names.test(name));
  if (counts.length === 0) throw new Error(`The kernel has no counter like ${names}`);
  return counts.reduce((sum, [, count]) => sum + count, 0);
}
