// Decodes the tables of legacy iptables.
import { createHash } from 'node:crypto';
import { INFO, type LegacyTable, listLegacyTables, readBlock, readInfo } from './legacy-tables.ts';
import type { Family } from '../../../net/address.ts';
import {
  ACCEPT,
  type Action,
  type BaseChain,
  DROP,
  equals,
  type Hook,
  IFNAMSIZ,
  type Match,
  numberOf,
  RETURN,
  type Rule,
  transfer,
  UNKNOWN,
} from './model.ts';
import { assemble, COUNTER, type Step } from './per-packet.ts';
import { Values } from './values.ts';
import type { TableSource } from './link.ts';
import { inTurns } from '../../../turns.ts';
import { addressAt, cString, decodeMatch, decodeTarget, type Extension } from './xt.ts';

/** Offsets in ipt_entry and ip6t_entry. */
const ENTRY = {
  IPv4: {
    address: 4,
    devices: 16,
    protocol: 80,
    flags: 82,
    inverted: 83,
    target: 88,
    next: 90,
    counters: 96,
    matches: 112,
    goto: 2,
    other: 1,
  },
  IPv6: {
    address: 16,
    devices: 64,
    protocol: 128,
    flags: 131,
    inverted: 132,
    target: 140,
    next: 142,
    counters: 152,
    matches: 168,
    goto: 4,
    other: 2,
  },
};
const SMALL_NAT_BYTES = 65_536;
const INVERTED = { input: 0x01, output: 0x02, saddr: 0x08, daddr: 0x10, protocol: 0x40 };
const EXTENSION = { name: 2, revision: 31, info: 32 };
const HOOKS: readonly Hook[] = ['prerouting', 'input', 'forward', 'output', 'postrouting'];
const PRIORITIES: Readonly<Record<string, number>> = {
  raw: -300,
  mangle: -150,
  nat: -100,
  security: 50,
};
const VERDICTS: Readonly<Record<number, Action>> = { [-1]: DROP, [-2]: ACCEPT, [-5]: RETURN };

/** A large NAT table, in which kube-proxy may keep 100,000 rules, counts only by its size. */
export async function legacyFingerprint(): Promise<string> {
  const hash = createHash('sha256');
  for (const table of listLegacyTables()) {
    const info = await readInfo(table);
    hash.update(info);
    if (table.name === 'nat' && info.readUInt32LE(INFO.size) > SMALL_NAT_BYTES) continue;
    const block = await readBlock(table, info);
    const { counters, matches } = ENTRY[table.family];
    await inTurns(entriesIn(block, table.family), ([, entry]) =>
      hash.update(entry.fill(0, counters, matches)),
    );
  }
  return hash.digest('hex');
}

export async function openLegacyTable(table: LegacyTable): Promise<TableSource> {
  const { tool, family, name } = table;
  const info = await readInfo(table);
  const block = await readBlock(table, info);
  const names = new Map<number, string>();
  const bases = HOOKS.flatMap((hook, i): BaseChain | [] => {
    if (!(info.readUInt32LE(INFO.validHooks) & (1 << i))) return [];
    names.set(info.readUInt32LE(INFO.starts + 4 * i), hook.toUpperCase());
    const policy = targetOf(block.subarray(info.readUInt32LE(INFO.policies + 4 * i)), family);
    const isSnat = name === 'nat' && (hook === 'input' || hook === 'postrouting');
    return {
      name: hook.toUpperCase(),
      hook,
      priority: isSnat ? 100 : (PRIORITIES[name] ?? 0),
      type: name === 'nat' ? 'nat' : 'filter',
      dropsByPolicy: VERDICTS[policy.info.readInt32LE()] === DROP,
    };
  });

  // An ERROR entry names the chain that follows it. A chain's last entry is its policy or a return.
  const offsets = new Map<string, number[]>();
  let current: number[] = [];
  await inTurns(entriesIn(block, family), ([at, entry]) => {
    const chain = names.get(at);
    if (chain !== undefined) offsets.set(chain, (current = []));
    const target = targetOf(entry, family);
    if (target.name === 'ERROR') names.set(at + entry.length, cString(target.info));
    else current.push(at);
  });

  const decoded = new Map<string, Rule[]>();
  return {
    place: `${tool} ${name}`,
    iptablesName: name,
    families: [family],
    bases,
    chainNames: () => Promise.resolve([...offsets.keys()]),
    async rules(chain) {
      const rules: Rule[] = decoded.get(chain) ?? [];
      if (decoded.has(chain)) return rules;
      await inTurns(offsets.get(chain)?.slice(0, -1) ?? [], (at) =>
        rules.push({
          chain,
          number: rules.length + 1,
          ...decodeEntry(block.subarray(at), family, names),
        }),
      );
      decoded.set(chain, rules);
      return rules;
    },
    set: () => Promise.resolve(Values.UNREAD),
  };
}

function* entriesIn(block: Buffer, family: Family): Generator<[offset: number, entry: Buffer]> {
  for (let at = 0; at < block.length;) {
    const end = at + block.readUInt16LE(at + ENTRY[family].next);
    yield [at, block.subarray(at, end)];
    at = end;
  }
}

function extensionAt(entry: Buffer, at: number, family: Family): Extension {
  return {
    name: cString(entry.subarray(at + EXTENSION.name, at + EXTENSION.revision)),
    revision: entry.readUInt8(at + EXTENSION.revision),
    info: entry.subarray(at + EXTENSION.info, at + entry.readUInt16LE(at)),
    family,
  };
}

function targetOf(entry: Buffer, family: Family): Extension {
  return extensionAt(entry, entry.readUInt16LE(ENTRY[family].target), family);
}

function decodeEntry(
  entry: Buffer,
  family: Family,
  chainAt: ReadonlyMap<number, string>,
): Omit<Rule, 'chain' | 'number'> {
  const at = ENTRY[family];
  const steps: Step[] = headerMatches(entry, family);
  let comment;
  for (
    let offset = at.matches;
    offset < entry.readUInt16LE(at.target);
    offset += entry.readUInt16LE(offset)
  ) {
    const extension = extensionAt(entry, offset, family);
    if (extension.name === 'comment') comment = cString(extension.info);
    steps.push(...decodeMatch(extension));
  }

  const target = targetOf(entry, family);
  if (target.name !== '') return { comment, ...assemble([...steps, ...decodeTarget(target)]) };
  // The standard target holds a verdict, or the offset to go on from.
  const verdict = target.info.readInt32LE();
  const chain = chainAt.get(verdict);
  const kind = entry.readUInt8(at.flags) & at.goto ? 'goto' : 'jump';
  const action = chain === undefined ? VERDICTS[verdict] : transfer(kind, chain);
  return { comment, ...assemble([...steps, action ?? COUNTER]) };
}

function headerMatches(entry: Buffer, family: Family): Match[] {
  const at = ENTRY[family];
  const isInverted = (field: keyof typeof INVERTED): boolean =>
    (entry.readUInt8(at.inverted) & INVERTED[field]) !== 0;
  const matches = (['saddr', 'daddr'] as const).flatMap((field, i) => {
    const mask = addressAt(entry, (2 + i) * at.address, family);
    return mask
      ? equals({ field, mask }, addressAt(entry, i * at.address, family), isInverted(field))
      : [];
  });
  const protocol = BigInt(entry.readUInt16LE(at.protocol));
  if (protocol) matches.push(equals({ field: 'protocol' }, protocol, isInverted('protocol')));
  // Both devices' names come first, and then both masks.
  (['input', 'output'] as const).forEach((side, i) => {
    const [name = 0n, mask = 0n] = [i, 2 + i].map((nth) =>
      numberOf(entry.subarray(at.devices + nth * IFNAMSIZ, at.devices + (nth + 1) * IFNAMSIZ)),
    );
    if (mask) matches.push(equals({ field: 'deviceName', mask }, name & mask, isInverted(side)));
  });
  if (entry.readUInt8(at.flags) & at.other) {
    const isForFragments = family === 'IPv4' && !(entry.readUInt8(at.inverted) & 0x20);
    matches.push(isForFragments ? equals({ field: 'fragment', mask: 0x1fffn }, 0n, true) : UNKNOWN);
  }
  return matches;
}
