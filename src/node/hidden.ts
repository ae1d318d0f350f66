// What on a node does not see Service traffic as it does under kube-proxy, if BPF NAT is used.
import { printable } from '../printable.ts';
import { canDrop } from './observe/rules/drops.ts';
import type { Table } from './observe/rules/model.ts';
import type { IpsecPolicy } from './observe/xfrm.ts';

/** More would tell an operator nothing new. */
const MOST_NAMED = 20;

export const BPF_NAT_HIDES = "with --nat=bpf, it sees a backend's address in place of a Service's";

/** Each chain that can drop and each IPsec policy. Nothing predicts whether they meet a Service. */
export async function affectedByBpfNat(
  tables: readonly Table[],
  ipsec: readonly IpsecPolicy[],
): Promise<string[]> {
  const chains: string[] = [];
  for (const table of tables) {
    for (const base of table.bases)
      if (await canDrop(table, base)) chains.push(`${table.place} ${base.name} can drop packets`);
  }
  const policies = ipsec.map((policy) => `${policy} selects traffic for IPsec`);
  return [...policies, ...chains].slice(0, MOST_NAMED).map(printable);
}
