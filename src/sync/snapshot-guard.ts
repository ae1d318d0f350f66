import { setTimeout as sleep } from 'node:timers/promises';
import { messageOf } from '../errors.ts';
import { log } from '../log.ts';
import type { DesiredState } from './desired.ts';

const POLL_MS = 1000;

/**
 * Lets a snapshot fill an empty datapath, but only while no kube-proxy runs on the node: its rules
 * may be current, and Holdfast's programs would override them. `findKubeProxy` returns the evidence.
 */
export function guardSnapshot(
  desired: DesiredState,
  findKubeProxy: () => Promise<string | undefined>,
): void {
  const { store } = desired;
  const isOnSnapshot = (): boolean => store.completeness === 'snapshot';
  const follow = async (): Promise<void> => {
    while (isOnSnapshot()) {
      const evidence = await findKubeProxy().catch(messageOf);
      if (!isOnSnapshot()) return;
      if (evidence !== undefined) {
        // For good: even the rules that it leaves behind are newer than the snapshot.
        log.info({ evidence }, 'Leaving Services to kube-proxy until the API server answers');
        desired.withdrawSnapshot();
        return;
      }
      desired.acceptSnapshot();
      await sleep(POLL_MS, undefined, { ref: false });
    }
  };
  store.on('completeness', () => void follow());
  void follow();
}
