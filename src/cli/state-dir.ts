import { removeSnapshots } from '../kube/snapshot/paths.ts';
import { forgetNatChoice } from '../nat/memory.ts';

/** A later installation must not start from this one's Services, or from its choice of NAT. */
export async function clearStateDir(stateDir: string): Promise<void> {
  await removeSnapshots(stateDir);
  await forgetNatChoice(stateDir);
}
