import type { Family } from '../net/address.ts';
import { type CleanupPlan, NOTHING } from './plan.ts';
import { runTool, type ToolCall } from './tools.ts';

export interface NftTable {
  readonly family: string;
  readonly name: string;
}

export const NFT_FAMILIES: Readonly<Record<Family, string>> = { IPv4: 'ip', IPv6: 'ip6' };

/**
 * The kernel translates the connections that kube-proxy made only while some NAT chain exists, and
 * tracks them only while some rule asks about them. This table is both, and decides nothing.
 */
export const KEEP_NAT_TABLE = 'holdfast-keep-nat';
const KEEP_NAT_CHAIN = 'chain keep { type nat hook postrouting priority srcnat; ct status dnat; }';

export async function listNftTables(): Promise<NftTable[]> {
  const listing = await runTool({ program: 'nft', args: ['--json', 'list', 'tables'] });
  const { nftables } = JSON.parse(listing) as { nftables: { table?: NftTable }[] };
  return nftables.flatMap(({ table }) => table ?? []);
}

export function isKubeProxyTable({ family, name }: NftTable): boolean {
  return name === 'kube-proxy' && Object.values(NFT_FAMILIES).includes(family);
}

/** One transaction, so that there is no moment without a NAT chain. */
export function planNftables(tables: readonly NftTable[]): CleanupPlan {
  const families = tables.filter(isKubeProxyTable).map(({ family }) => family);
  if (families.length === 0) return NOTHING;
  return {
    leftovers: families.map((family) => ({
      place: 'nftables',
      what: `table ${family} kube-proxy`,
    })),
    calls: [
      nft(
        families.flatMap((family) => [
          `table ${family} ${KEEP_NAT_TABLE} { ${KEEP_NAT_CHAIN}; }`,
          `delete table ${family} kube-proxy`,
        ]),
      ),
    ],
  };
}

export async function removeKeepNatTables(tables: readonly NftTable[]): Promise<void> {
  const ours = tables.filter(({ name }) => name === KEEP_NAT_TABLE);
  if (ours.length > 0)
    await runTool(nft(ours.map(({ family, name }) => `delete table ${family} ${name}`)));
}

function nft(commands: readonly string[]): ToolCall {
  // As an argument, because nft refuses to read a script from a socket, which Node's pipes are.
  return { program: 'nft', args: [commands.join('\n')] };
}
