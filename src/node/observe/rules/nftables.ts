// Reads nftables, and with it iptables' nft back end. What was read is kept until an event names it.
import {
  attribute,
  type Attributes,
  type Message,
  messagesIn,
  NLM_F_CREATE,
  NLM_F_EXCL,
} from '../../../datapath/netlink/message.ts';
import { NFT } from '../../../datapath/netlink/nft-messages.ts';
import {
  listNftTables,
  nftFamilyNumber,
  type NftTable,
  nftTableOf,
  isProxyTable,
} from '../nft-tables.ts';
import { FAMILIES, type Family } from '../../../net/address.ts';
import {
  type BaseChain,
  type Hook,
  IFNAMSIZ,
  type Match,
  numberOf,
  type Rule,
  type SetReference,
  within,
} from './model.ts';
import { Values } from './values.ts';
import { isLeftUnread, type TableSource } from './link.ts';
import { attributesOf, list } from '../../../datapath/netlink/nfnetlink.ts';
import { inTurns } from '../../../turns.ts';
import { isInert, isSelfContained } from './outline.ts';
import { decodeRule } from './nft-rule.ts';
import { hasStatefulElement, readNftSet } from './nft-sets.ts';

const CHAIN = { NAME: 3, HOOK: 4, POLICY: 5, TYPE: 7 };
/** In messages about rules, sets, elements and objects alike. */
const [TABLE, NAME] = [1, 2];
const HOOK = { NUMBER: 1, PRIORITY: 2, DEVICE: 3, DEVICES: 4 };
const DEVICE_NAME = 1;
const RULE_HANDLE = 3;
const NF_DROP = 0;
/** Going through more events than this would hold up the event loop. */
const MOST_EVENT_BYTES = 1 << 17;

/**
 * Each includes the one before. `verdicts` leaves all that was read as it is, as a set's new element
 * does. `plain-rules` outdates it, but cannot make the fast path hold more flows back.
 */
const CHANGES = ['verdicts', 'plain-rules', 'rules'] as const;
export type Change = (typeof CHANGES)[number];

/** A chain's decoded rules by handle, and the handles that events have named since. */
interface Decoded {
  rules: Map<bigint, Rule>;
  readonly changed: Set<bigint>;
}

const HOOKS: readonly Hook[] = [
  'prerouting',
  'input',
  'forward',
  'output',
  'postrouting',
  'ingress',
];
const NETDEV_HOOKS: readonly Hook[] = ['ingress', 'egress'];
const ONE_FAMILY: Readonly<Record<string, Family>> = { ip: 'IPv4', ip6: 'IPv6' };
const IPTABLES = new Set(['raw', 'mangle', 'nat', 'filter', 'security']);

const keyOf = ({ family, name }: NftTable, member = ''): string => `${family}\0${name}\0${member}`;
const iptablesNameOf = ({ family, name }: NftTable): string | undefined =>
  family in ONE_FAMILY && IPTABLES.has(name) ? name : undefined;

function placeOf(table: NftTable): string {
  const { family, name } = table;
  return iptablesNameOf(table) ? `${family}tables-nft ${name}` : `nftables ${family} ${name}`;
}

export class Nftables {
  // Promises, so that an event during a read discards that read too.
  #bases: Promise<Map<string, BaseChain[]>> | undefined;
  readonly #rules = new Map<string, Promise<Rule[]>>();
  readonly #decoded = new Map<string, Decoded>();
  readonly #verdictMaps = new Set<string>();
  /** The tables in which a per-packet rule, or a set that may be one, has been read. */
  readonly #withPerPacket = new Set<string>();
  /** By set, then by the layout of the key that looks into it. */
  readonly #sets = new Map<string, Map<string, Promise<Values>>>();

  async open(): Promise<TableSource[]> {
    const found = (await listNftTables()).filter(
      (table) => !isProxyTable(table) && !table.isDormant && table.family !== 'arp',
    );
    if (found.length === 0) return [];
    const bases = await (this.#bases ??= readBaseChains());
    return found.map((table) => {
      const family = ONE_FAMILY[table.family];
      return {
        place: placeOf(table),
        iptablesName: iptablesNameOf(table),
        families: family ? [family] : FAMILIES,
        bases: bases.get(keyOf(table)) ?? [],
        chainNames: () => readChainNames(table),
        rules: (chain) =>
          remember(this.#rules, keyOf(table, chain), () => this.#readRules(table, chain)),
        set: (set) => this.#set(table, set),
      };
    });
  }

  /** Decoding costs far more than listing, so one new rule in a long chain is decoded alone. */
  async #readRules(table: NftTable, chain: string): Promise<Rule[]> {
    const decoded = remember(this.#decoded, keyOf(table, chain), (): Decoded => ({
      rules: new Map(),
      changed: new Set(),
    }));
    const known = decoded.rules;
    for (const handle of decoded.changed) known.delete(handle);
    decoded.changed.clear();
    const which = [attribute(TABLE, table.name), attribute(NAME, chain)];
    const rules = new Map<bigint, Rule>();
    await inTurns(await list(NFT.GETRULE, nftFamilyNumber(table), ...which), (payload) => {
      const attributes = attributesOf(payload);
      const [handle, number] = [handleOf(attributes), rules.size + 1];
      const rule = known.get(handle) ?? decodeRule(attributes, number, ONE_FAMILY[table.family]);
      if (rule.perPacket) this.#withPerPacket.add(keyOf(table));
      rules.set(handle, rule.number === number ? rule : { ...rule, number });
    });
    decoded.rules = rules;
    return [...rules.values()];
  }

  #set(table: NftTable, set: SetReference): Promise<Values> {
    if (set.kind === 'ipset') return Promise.resolve(Values.UNREAD);
    if (set.isVerdictMap) this.#verdictMaps.add(keyOf(table, set.name));
    const layouts = remember(
      this.#sets,
      keyOf(table, set.name),
      () => new Map<string, Promise<Values>>(),
    );
    const layout = set.slices
      .map(({ offset, length, hostOrder }) => [offset, length, hostOrder])
      .join();
    return remember(layouts, layout, async () => {
      const values = await readNftSet(table, set.name, set.slices);
      if (values === Values.STATEFUL || (set.isVerdictMap && !values.isRead))
        this.#withPerPacket.add(keyOf(table));
      return values;
    });
  }

  /** Forgets what the events have outdated. `events` is undefined if some were lost. */
  notice(events: Buffer | undefined): Change | undefined {
    if (!events || events.length > MOST_EVENT_BYTES) {
      this.forget();
      return 'rules';
    }
    let worst = -1;
    for (const message of messagesIn(events)) {
      const table = nftTableOf(message.payload);
      if (message.type === NFT.NEWGEN || isProxyTable(table)) continue;
      worst = Math.max(worst, CHANGES.indexOf(this.#take(table, message)));
    }
    return CHANGES[worst];
  }

  #take(table: NftTable, { type, flags, payload }: Message): Change {
    const attributes = attributesOf(payload);
    const isChain = type === NFT.NEWCHAIN || type === NFT.DELCHAIN;
    const name = attributes.text(isChain ? CHAIN.NAME : NAME) ?? '';
    const member = keyOf(table, name);
    const isUnread = isLeftUnread(iptablesNameOf(table) ?? '', name);
    switch (type) {
      case NFT.NEWRULE:
      case NFT.DELRULE:
        this.#decoded.get(member)?.changed.add(handleOf(attributes));
        this.#rules.delete(member);
        return isUnread ? 'verdicts' : this.#changeByRule(table, attributes, type === NFT.DELRULE);
      case NFT.NEWSETELEM:
      case NFT.DELSETELEM:
        if (!this.#verdictMaps.has(member) && !hasStatefulElement(payload)) return 'verdicts';
        this.#sets.delete(member);
        return 'rules';
      case NFT.NEWSET:
      case NFT.DELSET:
        this.#verdictMaps.delete(member);
        this.#sets.delete(member);
        return 'rules';
      case NFT.NEWCHAIN:
      case NFT.DELCHAIN:
        this.#rules.delete(member);
        this.#decoded.delete(member);
        if (attributes.bytes(CHAIN.HOOK)) this.#bases = undefined;
        // A chain that was not created may have been renamed, in the rules that jump to it too.
        else if (type === NFT.NEWCHAIN && !(flags & (NLM_F_CREATE | NLM_F_EXCL)))
          this.forget(table);
        return isUnread ? 'verdicts' : 'rules';
      default:
        this.forget(table);
        return 'rules';
    }
  }

  #changeByRule(table: NftTable, attributes: Attributes, isDeleted: boolean): Change {
    const rule = decodeRule(attributes, 0, ONE_FAMILY[table.family]);
    const isPlain = this.#withPerPacket.has(keyOf(table))
      ? isInert(rule)
      : isDeleted || isSelfContained(rule);
    return isPlain ? 'plain-rules' : 'rules';
  }

  forget(table?: NftTable): void {
    const prefix = table ? keyOf(table) : '';
    this.#bases = undefined;
    for (const cache of [
      this.#rules,
      this.#decoded,
      this.#sets,
      this.#verdictMaps,
      this.#withPerPacket,
    ])
      for (const key of cache.keys()) if (key.startsWith(prefix)) cache.delete(key);
  }
}

function handleOf(rule: Attributes): bigint {
  return rule.bytes(RULE_HANDLE)?.readBigUInt64BE() ?? 0n;
}

/** Undefined if the chain is not tied to devices, or names them by a prefix. */
function devicesOf(hook: Attributes): Match | undefined {
  const listed = [...hook.nested(HOOK.DEVICES)];
  if (listed.some(([type]) => type !== DEVICE_NAME)) return undefined;
  const names = [...listed.map(([, name]) => name), hook.bytes(HOOK.DEVICE) ?? []].flat();
  const numbers = names.map((name) => numberOf(Buffer.concat([name], IFNAMSIZ)));
  const ranges = numbers.map((number) => [number, number] as const);
  return names.length > 0 ? within({ field: 'deviceName' }, ranges) : undefined;
}

function remember<T>(cache: Map<string, T>, key: string, make: () => T): T {
  const value = cache.get(key) ?? make();
  cache.set(key, value);
  return value;
}

/** The kernel cannot list only base chains, or only one table's. */
async function readBaseChains(): Promise<Map<string, BaseChain[]>> {
  const bases = new Map<string, BaseChain[]>();
  await inTurns(await list(NFT.GETCHAIN, 0), (payload) => {
    const chain = attributesOf(payload);
    const number = chain.nested(CHAIN.HOOK).bigEndian(HOOK.NUMBER);
    if (number === undefined) return;
    const table = nftTableOf(payload);
    const hook = (table.family === 'netdev' ? NETDEV_HOOKS : HOOKS)[number];
    if (!hook) return;
    const type = chain.text(CHAIN.TYPE) === 'nat' ? 'nat' : 'filter';
    remember(bases, keyOf(table), () => []).push({
      name: chain.text(CHAIN.NAME) ?? '',
      hook,
      priority: chain.nested(CHAIN.HOOK).bytes(HOOK.PRIORITY)?.readInt32BE() ?? 0,
      devices: devicesOf(chain.nested(CHAIN.HOOK)),
      type: table.family === 'bridge' ? 'bridge' : type,
      dropsByPolicy: chain.bigEndian(CHAIN.POLICY) === NF_DROP,
    });
  });
  return bases;
}

async function readChainNames(table: NftTable): Promise<string[]> {
  const names: string[] = [];
  await inTurns(await list(NFT.GETCHAIN, nftFamilyNumber(table)), (payload) => {
    const chain = attributesOf(payload);
    if (chain.text(TABLE) === table.name) names.push(chain.text(CHAIN.NAME) ?? '');
  });
  return names;
}
