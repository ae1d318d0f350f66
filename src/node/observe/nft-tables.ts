// nftables' tables, over netlink: an older `nft` crashes on sets that a newer one has written.
import { attribute } from '../../datapath/netlink/message.ts';
import { attributesOf, get, list } from '../../datapath/netlink/nfnetlink.ts';
import { NFT } from '../../datapath/netlink/nft-messages.ts';
import { hasErrno } from '../../errors.ts';

export interface NftTable {
  readonly family: string;
  readonly name: string;
  readonly isDormant?: boolean;
  /** All that is left of it is the chain that keeps Calico in its nftables mode. */
  readonly isPlaceholder?: boolean;
}

const TABLE = { NAME: 1, FLAGS: 2, USE: 3 };
const CHAIN = { NAME: 3 };
const RULE = { TABLE: 1, CHAIN: 2 };
const DORMANT = 1;
const FAMILY_NUMBERS: Readonly<Record<string, number>> = {
  inet: 1,
  ip: 2,
  arp: 3,
  netdev: 5,
  bridge: 7,
  ip6: 10,
};
const FAMILY_NAMES = new Map(
  Object.entries(FAMILY_NUMBERS).map(([name, number]) => [number, name]),
);

/**
 * The kernel translates the connections that kube-proxy made only while some NAT chain exists, and
 * tracks them only while some rule asks about them. This table is both, and decides nothing.
 */
export const KEEP_NAT_TABLE = 'holdfast-keep-nat';
/**
 * With `nftablesMode: Auto`, Calico's Felix uses nftables if a table named kube-proxy has a chain,
 * and restarts in another mode when it no longer has.
 */
export const PLACEHOLDER_CHAIN = 'holdfast-placeholder';

export function nftFamilyNumber({ family }: NftTable): number {
  return FAMILY_NUMBERS[family] ?? 0;
}

/** The table that any nftables message is about. */
export function nftTableOf(payload: Buffer): NftTable {
  return {
    family: FAMILY_NAMES.get(payload.readUInt8(0)) ?? '',
    name: attributesOf(payload).text(TABLE.NAME) ?? '',
  };
}

export async function listNftTables(): Promise<NftTable[]> {
  const payloads = await list(NFT.GETTABLE, 0).catch((error: unknown) => {
    if (hasErrno(error, 'EPROTONOSUPPORT', 'EINVAL')) return []; // The kernel has no nftables.
    throw error;
  });
  const tables = payloads.map(async (payload) => {
    const [table, attributes] = [nftTableOf(payload), attributesOf(payload)];
    const isBare = isKubeProxyTable(table) && attributes.bigEndian(TABLE.USE) === 1;
    return {
      ...table,
      isDormant: ((attributes.bigEndian(TABLE.FLAGS) ?? 0) & DORMANT) !== 0,
      isPlaceholder: isBare && (await hasNftChain(table, PLACEHOLDER_CHAIN)),
    };
  });
  return Promise.all(tables);
}

export function hasNftChain(table: NftTable, chain: string): Promise<boolean> {
  return get(
    NFT.GETCHAIN,
    nftFamilyNumber(table),
    attribute(TABLE.NAME, table.name),
    attribute(CHAIN.NAME, chain),
  ).then(
    () => true,
    (error: unknown) => {
      if (hasErrno(error, 'ENOENT')) return false;
      throw error;
    },
  );
}

/** For a chain that is known to be short. */
export async function hasNftRules(table: NftTable, chain: string): Promise<boolean> {
  const which = [attribute(RULE.TABLE, table.name), attribute(RULE.CHAIN, chain)];
  return (await list(NFT.GETRULE, nftFamilyNumber(table), ...which)).length > 0;
}

export function isKubeProxyTable({ family, name, isPlaceholder }: NftTable): boolean {
  return name === 'kube-proxy' && (family === 'ip' || family === 'ip6') && !isPlaceholder;
}

/** kube-proxy's or Holdfast's. */
export function isProxyTable({ name }: NftTable): boolean {
  return name === 'kube-proxy' || name === 'holdfast' || name.startsWith('holdfast-');
}
