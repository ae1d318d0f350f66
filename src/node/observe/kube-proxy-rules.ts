// What kube-proxy has written, told from a few chains' names: its rules may number 100,000.
import { FAMILIES, type Family } from '../../net/address.ts';
import type { KubeProxyRules } from './kube-proxy-verdict.ts';
import {
  hasNftChain,
  hasNftRules,
  isKubeProxyTable,
  KEEP_NAT_TABLE,
  listNftTables,
} from './nft-tables.ts';
import { type LegacyTable, listLegacyTables, readBlock, readInfo } from './rules/legacy-tables.ts';

const NFT_FAMILIES = { IPv4: 'ip', IPv6: 'ip6' };

interface Marker {
  readonly table: string;
  readonly chain: string;
  /** If given, the chain must have a rule, which in a legacy table is found by this comment. */
  readonly comment?: string;
}

/** For each mode, what kube-proxy makes as it starts, and what it makes last in a sync. */
const MODES: readonly { readonly started: Marker; readonly synced: Marker }[] = [
  {
    started: { table: 'mangle', chain: 'KUBE-PROXY-CANARY' },
    synced: { table: 'nat', chain: 'KUBE-NODEPORTS' },
  },
  // IPVS mode has no canary. A take-over may keep the first of these for a while, but not the second.
  {
    started: { table: 'nat', chain: 'KUBE-NODE-PORT' },
    synced: {
      table: 'filter',
      chain: 'KUBE-NODE-PORT',
      comment: 'Kubernetes health check node port',
    },
  },
];
const MARKERS = MODES.flatMap(({ started, synced }) => [started, synced]);
const NFTABLES_SYNCED: Marker = { table: 'kube-proxy', chain: 'services' };

/** A legacy table can only be read whole. A chain cannot come or go without changing its `info`. */
const legacyChains = new Map<string, { readonly info: Buffer; readonly found: Marker[] }>();

export async function readKubeProxyRules(): Promise<KubeProxyRules> {
  const [nftTables, legacyTables] = [await listNftTables(), listLegacyTables()];
  const has = async (family: Family, marker: Marker): Promise<boolean> => {
    const { table: name, chain, comment } = marker;
    const nft = nftTables.find(
      (each) => each.name === name && each.family === NFT_FAMILIES[family],
    );
    const legacy = legacyTables.find((each) => each.name === name && each.family === family);
    if (nft && (await (comment ? hasNftRules : hasNftChain)(nft, chain))) return true;
    return legacy !== undefined && (await markersIn(legacy)).includes(marker);
  };

  const families: Family[] = [];
  let hasRules = nftTables.some(isKubeProxyTable);
  for (const family of FAMILIES) {
    let isSynced = await has(family, NFTABLES_SYNCED);
    for (const { started, synced } of MODES) {
      if (!(await has(family, started))) continue;
      hasRules = true;
      isSynced ||= await has(family, synced);
    }
    if (isSynced) families.push(family);
  }
  const hasKeepNat = nftTables.some(({ name }) => name === KEEP_NAT_TABLE);
  const usesNftables = hasKeepNat || nftTables.some(({ name }) => name === 'kube-proxy');
  return { hasRules, families, usesNftables, hasKeepNat };
}

async function markersIn(table: LegacyTable): Promise<Marker[]> {
  const [key, info] = [`${table.tool} ${table.name}`, await readInfo(table)];
  const known = legacyChains.get(key);
  if (known?.info.equals(info)) return known.found;
  const block = await readBlock(table, info);
  const found = MARKERS.filter(({ chain, comment }) => block.includes(`${comment ?? chain}\0`));
  legacyChains.set(key, { info, found });
  return found;
}
