// How far a DaemonSet that runs one command on every node has got.
import type { V1DaemonSet, V1Pod } from '@kubernetes/client-node';

export type Progress =
  | { readonly state: 'done' }
  /** Each line names a node, and what is the matter there. */
  | { readonly state: 'waiting' | 'failed'; readonly lines: readonly string[] };

export function progressOf(set: V1DaemonSet, pods: readonly V1Pod[]): Progress {
  // The pods of an earlier attempt may still be there.
  const own = pods.filter(({ metadata }) =>
    metadata?.ownerReferences?.some(({ uid }) => uid === set.metadata?.uid),
  );
  const failures: string[] = [];
  const waits: string[] = [];
  for (const { spec, status, metadata } of own) {
    const node = spec?.nodeName ?? `the pod ${metadata?.name ?? ''}`;
    const { state, lastState } = status?.initContainerStatuses?.[0] ?? {};
    const exit = state?.terminated ?? lastState?.terminated;
    if (!exit) waits.push(`${node}: ${state?.waiting?.reason ?? status?.phase ?? 'Pending'}`);
    else if (exit.exitCode !== 0)
      failures.push(`${node}: ${exit.message?.trim() || `exit status ${exit.exitCode}`}`);
  }
  if (failures.length > 0) return { state: 'failed', lines: failures.sort() };

  if (!set.status?.observedGeneration) waits.push('the DaemonSet controller has not acted');
  const podless = (set.status?.desiredNumberScheduled ?? 0) - own.length;
  if (podless > 0) waits.push(`nodes with no pod yet: ${podless}`);
  return waits.length > 0 ? { state: 'waiting', lines: waits.sort() } : { state: 'done' };
}
