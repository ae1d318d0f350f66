// nftables' tables, over netlink: an older `nft` crashes on sets that a newer one has written.
import { closeSync } from 'node:fs';
import { addon } from '../datapath/bpf/addon.ts';
import {
  attribute,
  message,
  nested,
  NETLINK_NETFILTER,
  NLM_F_CREATE,
  NLM_F_REQUEST,
  parseAnswer,
} from '../datapath/netlink/message.ts';
import { hasErrno } from '../errors.ts';
import { attributesOf, get, list, nfgenmsg } from '../datapath/netlink/nfnetlink.ts';
import { type CleanupPlan, NOTHING } from './plan.ts';

export interface NftTable {
  readonly family: string;
  readonly name: string;
  readonly isDormant?: boolean;
  /** All that is left of it is the chain that keeps Calico in its nftables mode. */
  readonly isPlaceholder?: boolean;
}

export const NFT = {
  NEWTABLE: 0xa00,
  GETTABLE: 0xa01,
  DELTABLE: 0xa02,
  NEWCHAIN: 0xa03,
  GETCHAIN: 0xa04,
  DELCHAIN: 0xa05,
  NEWRULE: 0xa06,
  GETRULE: 0xa07,
  DELRULE: 0xa08,
  NEWSET: 0xa09,
  GETSET: 0xa0a,
  DELSET: 0xa0b,
  NEWSETELEM: 0xa0c,
  GETSETELEM: 0xa0d,
  DELSETELEM: 0xa0e,
  NEWGEN: 0xa0f,
  GETOBJ: 0xa13,
};
const BATCH = { BEGIN: 0x10, END: 0x11 };
const NFNL_SUBSYS_NFTABLES = 10;
const TABLE = { NAME: 1, FLAGS: 2, USE: 3 };
const CHAIN = { NAME: 3, HOOK: 4, TYPE: 7 };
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
const PLACEHOLDER_CHAIN = 'holdfast-placeholder';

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
    () => false,
  );
}

export function isKubeProxyTable({ family, name, isPlaceholder }: NftTable): boolean {
  return name === 'kube-proxy' && (family === 'ip' || family === 'ip6') && !isPlaceholder;
}

/** kube-proxy's or Holdfast's. */
export function isProxyTable({ name }: NftTable): boolean {
  return name === 'kube-proxy' || name === 'holdfast' || name.startsWith('holdfast-');
}

/** Whether kube-proxy runs, or last ran, in its nftables mode since the node booted. */
export function showsNftablesMode(tables: readonly NftTable[]): boolean {
  return tables.some(({ name }) => name === 'kube-proxy' || name === KEEP_NAT_TABLE);
}

export function calicoFollowsKubeProxy(tables: readonly NftTable[]): boolean {
  return ['calico', 'kube-proxy'].every((wanted) => tables.some(({ name }) => name === wanted));
}

export const CALICO_WARNING = {
  detail:
    "Calico uses nftables, perhaps only because kube-proxy did. It may then change its dataplane at the node's next reboot",
  fix: 'set nftablesMode to Enabled in the FelixConfiguration, or linuxDataplane to Nftables in the Installation',
};

/** One transaction, so that there is no moment without a NAT chain or without the placeholder. */
export function planNftables(tables: readonly NftTable[]): CleanupPlan {
  const doomed = tables.filter(isKubeProxyTable);
  if (doomed.length === 0) return NOTHING;
  const keepsPlaceholder = calicoFollowsKubeProxy(tables);
  const messages = doomed.flatMap((table) => [
    ...keepNatTable(table.family),
    change(NFT.DELTABLE, table),
    ...(keepsPlaceholder
      ? [
          change(NFT.NEWTABLE, table),
          change(NFT.NEWCHAIN, table, attribute(CHAIN.NAME, PLACEHOLDER_CHAIN)),
        ]
      : []),
  ]);
  const leftovers = doomed.flatMap(({ family }) => {
    const removed = { place: 'nftables', what: `table ${family} kube-proxy` };
    const keptBecause = 'Calico may choose its nftables mode by it';
    return keepsPlaceholder
      ? [removed, { ...removed, what: `an empty ${removed.what}`, keptBecause }]
      : removed;
  });
  return { leftovers, calls: [{ nftables: messages }] };
}

/** All of the changes take effect, or none. */
export function commitNftables(changes: readonly Buffer[]): void {
  const header = Buffer.from([0, 0, 0, NFNL_SUBSYS_NFTABLES]);
  const [begin, end] = [
    message(BATCH.BEGIN, NLM_F_REQUEST, [header]),
    message(BATCH.END, NLM_F_REQUEST, [header]),
  ];
  const { fd } = addon.netlinkOpen(NETLINK_NETFILTER);
  try {
    parseAnswer(addon.netlinkExchange(fd, Buffer.concat([begin, ...changes, end])));
  } finally {
    closeSync(fd);
  }
}

function change(type: number, table: NftTable, ...attributes: Buffer[]): Buffer {
  const flags = NLM_F_REQUEST | (type === NFT.DELTABLE ? 0 : NLM_F_CREATE);
  return message(type, flags, [
    nfgenmsg(nftFamilyNumber(table)),
    attribute(TABLE.NAME, table.name),
    ...attributes,
  ]);
}

/** `chain keep { type nat hook postrouting priority srcnat; ct status dnat; }`, made afresh. */
function keepNatTable(family: string): Buffer[] {
  const table = { family, name: KEEP_NAT_TABLE };
  const [POSTROUTING, SRCNAT, REGISTER, CT_STATUS, DNAT, NOT_EQUAL] = [4, 100, 1, 2, 0x20, 1];
  const number = (type: number, value: number): Buffer =>
    attribute(type, Buffer.from([0, 0, 0, value]));
  const constant = (type: number, value: number): Buffer => nested(type, attribute(1, value));
  const expression = (name: string, ...data: Buffer[]): Buffer =>
    nested(1, attribute(1, name), nested(2, ...data));
  const hook = nested(CHAIN.HOOK, number(1, POSTROUTING), number(2, SRCNAT));
  const isTranslated = nested(
    4,
    expression('ct', number(1, REGISTER), number(2, CT_STATUS)),
    expression(
      'bitwise',
      number(1, REGISTER),
      number(2, REGISTER),
      number(3, 4),
      constant(4, DNAT),
      constant(5, 0),
    ),
    expression('cmp', number(1, REGISTER), number(2, NOT_EQUAL), constant(3, 0)),
  );
  return [
    ...[NFT.NEWTABLE, NFT.DELTABLE, NFT.NEWTABLE].map((type) => change(type, table)),
    change(NFT.NEWCHAIN, table, attribute(CHAIN.NAME, 'keep'), hook, attribute(CHAIN.TYPE, 'nat')),
    change(NFT.NEWRULE, table, attribute(2, 'keep'), isTranslated),
  ];
}

export function removeKeepNatTables(tables: readonly NftTable[]): Promise<void> {
  const ours = tables.filter(({ name }) => name === KEEP_NAT_TABLE);
  if (ours.length > 0) commitNftables(ours.map((table) => change(NFT.DELTABLE, table)));
  return Promise.resolve();
}
