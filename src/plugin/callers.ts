// Names the addresses that the nodes have counted, and adds them up. Nothing here has effects.
import type { V1Node, V1Pod } from '@kubernetes/client-node';
import type { CallersReport } from '../diagnose/reports.ts';
import type { Address } from '../net/address.ts';
import { keyOf } from './names.ts';

export type Grouping = 'workload' | 'pod';

export interface CallerRow {
  /** Such as `shop/deployment/cart`, `shop/cart-7d9c5-x2k4q`, `node/n1`, or an outside address. */
  readonly caller: string;
  readonly addresses: Address[];
  /** Where its connections enter the Service. */
  readonly nodes: string[];
  open: number;
  connections: number;
  perSecond: number;
  refused: number;
  unanswered: number;
  dropped: number;
}

export function nameAddresses(
  pods: readonly V1Pod[],
  nodes: readonly V1Node[],
  by: Grouping,
): Map<Address, string> {
  const names = new Map<Address, string>();
  for (const pod of pods) {
    // A pod that has ended keeps an address that another may have by now.
    if (pod.spec?.hostNetwork || ['Succeeded', 'Failed'].includes(pod.status?.phase ?? ''))
      continue;
    for (const { ip } of pod.status?.podIPs ?? [])
      names.set(ip, by === 'pod' ? keyOf(pod) : workloadOf(pod));
  }
  for (const { metadata, status } of nodes) {
    for (const { address } of status?.addresses ?? [])
      names.set(address, `node/${metadata?.name ?? ''}`);
  }
  return names;
}

function workloadOf(pod: V1Pod): string {
  const { metadata } = pod;
  const namespace = metadata?.namespace ?? '';
  const owner = metadata?.ownerReferences?.find(({ controller }) => controller);
  if (!owner || owner.kind === 'Node') return keyOf(pod);
  // A Deployment names its ReplicaSets after itself and the hash, which saves reading them.
  const suffix = `-${metadata?.labels?.['pod-template-hash'] ?? ''}`;
  return owner.kind === 'ReplicaSet' && owner.name.endsWith(suffix)
    ? `${namespace}/deployment/${owner.name.slice(0, -suffix.length)}`
    : `${namespace}/${owner.kind.toLowerCase()}/${owner.name}`;
}

/** The busiest first. */
export function groupCallers(
  reports: readonly (CallersReport & { readonly node: string })[],
  names: ReadonlyMap<Address, string>,
): CallerRow[] {
  const rows = new Map<string, CallerRow>();
  for (const { node, seconds, callers } of reports) {
    for (const { address, ...counts } of callers) {
      const caller = names.get(address) ?? address;
      const row = rows.get(caller) ?? {
        ...{ caller, addresses: [] as Address[], nodes: [] as string[] },
        ...{ open: 0, connections: 0, perSecond: 0, refused: 0, unanswered: 0, dropped: 0 },
      };
      rows.set(caller, row);
      if (!row.addresses.includes(address)) row.addresses.push(address);
      if (!row.nodes.includes(node)) row.nodes.push(node);
      for (const field of ['open', 'connections', 'refused', 'unanswered', 'dropped'] as const) {
        row[field] += counts[field];
      }
      row.perSecond += counts.connections / seconds;
    }
  }
  return [...rows.values()].sort((a, b) => b.connections - a.connections || b.open - a.open);
}
