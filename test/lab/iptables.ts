// Rules and sets as CNIs write them: with iptables-restore and ipset, once for each family.
import type { Family } from '../../src/net/address.ts';
import { FAMILIES, type PerFamily } from './addresses.ts';
import type { Namespace } from './namespace.ts';

type Table = 'raw' | 'mangle' | 'nat' | 'filter';
/** Lines for iptables-restore. `:name -` makes a chain, or empties it. */
export type Tables = Partial<Record<Table, string>>;

const PROGRAM: PerFamily<string> = { IPv4: 'iptables', IPv6: 'ip6tables' };

/** Applies the lines, and leaves the rest of each table as it is. */
export async function iptables(
  host: Namespace,
  tablesOf: (family: Family) => Tables,
): Promise<void> {
  for (const family of FAMILIES) {
    const input = Object.entries(tablesOf(family))
      .map(([table, lines]) => `*${table}\n${lines.replace(/^\s+/gm, '')}\nCOMMIT\n`)
      .join('');
    await host.run([`${PROGRAM[family]}-restore`, '--noflush'], { input });
  }
}

/** Lines that make these chains. */
export function chains(...names: string[]): string {
  return lines(names, (name) => `:${name} -`);
}

export function lines<T>(items: readonly T[], render: (item: T) => string): string {
  return items.map(render).join('\n');
}

/** Lines that move a rule to the top of its chain. */
export function moveToTop(chain: string, rule: string): string {
  return `-D ${chain} ${rule}\n-I ${chain} ${rule}`;
}

/** Adds addresses or networks to one ipset for each family, and makes the sets if need be. */
export async function addToSet(
  host: Namespace,
  nameOf: (family: Family) => string,
  members: readonly PerFamily[],
): Promise<void> {
  const input = lines(FAMILIES, (family) => {
    const name = nameOf(family);
    const create = `create ${name} hash:net family ${family === 'IPv4' ? 'inet' : 'inet6'}`;
    return `${create}\n${lines(members, (member) => `add ${name} ${member[family]}`)}\n`;
  });
  await host.run(['ipset', 'restore', '-exist'], { input });
}
