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
const BUCKETS = 'sys/module/nf_conntrack/parameters/hashsize';
const ENTRIES_PER_BUCKET = 4;

export async function tuneKernel(tuning: KernelTuning, root = '/'): Promise<void> {
  const net = existsSync(join(root, HOST_NET)) ? HOST_NET : 'proc/sys/net';
  const conntrack = `${net}/netfilter/nf_conntrack`;
  const failures: string[] = [];
  const set = async (path: string, value: number, bound?: 'at least'): Promise<boolean> => {
    if (value === 0) return false;
    const file = join(root, path);
    try {
      const current = Number(await readFile(file, 'utf8'));
      if (bound ? current >= value : current === value) return false;
      await writeFile(file, String(value));
      log.debug({ file, value }, 'Changed a kernel setting');
      return true;
    } catch (error) {
      failures.push(messageOf(error));
      return false;
    }
  };

  // Only the machine's first network namespace may raise the limit, and so only it gets to resize.
  if (await set(`${conntrack}_max`, tuning.conntrackMax, 'at least')) {
    await set(BUCKETS, Math.ceil(tuning.conntrackMax / ENTRIES_PER_BUCKET), 'at least');
  }
  for (const [name, value] of Object.entries(tuning.conntrack))
    await set(`${conntrack}_${name}`, value);
  // In the DaemonSet the kubelet has set this, and the agent lacks the capability to lower it.
  if (net !== HOST_NET) await set('proc/self/oom_score_adj', tuning.oomScoreAdj);

  if (failures.length > 0) {
    log.warn(
      { failures },
      "Could not make some of kube-proxy's kernel settings; make them on the host",
    );
  }
}
