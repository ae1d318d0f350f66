// The kernel settings that kube-proxy makes. The CNI's connections go through conntrack whatever
// the proxy, and so rely on them. A setting that cannot be made is logged and never fatal.
import { existsSync } from 'node:fs';
import { readFile, writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import { messageOf } from '../errors.ts';
import { log } from '../log.ts';
import type { KernelTuning } from './agent-config.ts';

/** A container's own /proc/sys is read-only, so the DaemonSet mounts the host's here. */
const HOST_NET = 'host/proc/sys/net';
const ENTRIES_PER_BUCKET = 4;
const MODULE_POLL_MS = 1000;

/** If the nf_conntrack module is not loaded yet, its settings are made in the background once it is. */
export async function tuneKernel(tuning: KernelTuning, root = '/'): Promise<void> {
  const inPod = existsSync(join(root, HOST_NET));
  const prefix = join(root, inPod ? HOST_NET : 'proc/sys/net', 'netfilter/nf_conntrack');
  const tuneConntrack = (): Promise<void> =>
    apply(async (set) => {
      // The sysctl, unlike the module's `hashsize` parameter, can be written from a pod.
      if (await set(`${prefix}_max`, tuning.conntrackMax, 'at least')) {
        const buckets = Math.ceil(tuning.conntrackMax / ENTRIES_PER_BUCKET);
        await set(`${prefix}_buckets`, buckets, 'at least');
      }
      for (const [name, value] of Object.entries(tuning.conntrack))
        await set(`${prefix}_${name}`, value);
    });

  // In the DaemonSet the kubelet has set this, and the agent lacks the capability to lower it.
  if (!inPod) await apply((set) => set(join(root, 'proc/self/oom_score_adj'), tuning.oomScoreAdj));

  const isLoaded = (): boolean => existsSync(`${prefix}_max`);
  if (isLoaded()) return tuneConntrack();
  log.info('Waiting for the nf_conntrack module, to make its settings');
  const timer = setInterval(() => {
    if (!isLoaded()) return;
    clearInterval(timer);
    void tuneConntrack();
  }, MODULE_POLL_MS).unref();
}

/** Zero leaves a setting alone. The result says whether the setting now holds. */
type Setter = (file: string, value: number, bound?: 'at least') => Promise<boolean>;

async function apply(settings: (set: Setter) => Promise<unknown>): Promise<void> {
  const failures: string[] = [];
  await settings(async (file, value, bound) => {
    if (value === 0) return false;
    try {
      const current = Number(await readFile(file, 'utf8'));
      if (bound ? current >= value : current === value) return true;
      await writeFile(file, String(value));
      log.debug({ file, value }, 'Changed a kernel setting');
      return true;
    } catch (error) {
      failures.push(messageOf(error));
      return false;
    }
  });
  if (failures.length > 0) {
    log.warn(
      { failures },
      "Could not make some of kube-proxy's kernel settings; make them on the host",
    );
  }
}
