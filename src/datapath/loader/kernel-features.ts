// What the kernel can do, read from its BTF. A version says little: RHEL 9 calls itself 5.14, and
// has BPF features from 6.x.
import { existsSync, readFileSync } from 'node:fs';
import { hasErrno } from '../../errors.ts';

const BTF = '/sys/kernel/btf';

/** Each feature, by a function that the kernel has only if it implements the feature. */
const REQUIRED = {
  bpf_loop: 'the bpf_loop helper (Linux 5.17)',
  bpf_set_retval: 'the bpf_set_retval helper (Linux 5.18, CONFIG_CGROUP_BPF)',
  bpf_xdp_get_buff_len: 'the bpf_xdp_get_buff_len helper (Linux 5.18)',
  bpf_timer_init: 'BPF timers (Linux 5.15)',
  bpf_redirect_neigh: 'the bpf_redirect_neigh helper (Linux 5.10)',
  bpf_ringbuf_reserve: 'BPF ring buffers (Linux 5.8)',
} as const;
const TCX = 'tcx_link_attach';
/**
 * Came with the series, in Linux 6.7, that made veth count what bpf_redirect_peer delivers. The name
 * is in stable 6.1 too, so it is trusted only beside tcx.
 */
const PEER_COUNTERS = 'NETDEV_PCPU_STAT_TSTATS';
const CONNTRACK_KFUNCS = [
  'bpf_skb_ct_lookup',
  'bpf_ct_release',
  'bpf_ct_change_status',
  'bpf_ct_change_timeout',
];

interface KernelFeatures {
  /** What Holdfast needs and the kernel lacks, in words. */
  readonly missing: readonly string[];
  readonly tcx: boolean;
  readonly countsPeerRedirects: boolean;
  readonly builtInKfuncs: readonly string[];
}

export type ConntrackSupport =
  | { readonly state: 'usable' | 'not-loaded' | 'no-module-btf' }
  | { readonly state: 'no-kfuncs'; readonly missing: readonly string[] };

let probed: KernelFeatures | undefined;

export function kernelFeatures(): KernelFeatures {
  return (probed ??= probe());
}

function probe(): KernelFeatures {
  const btf = readBtf('vmlinux');
  const missing = btf
    ? Object.entries(REQUIRED).flatMap(([name, what]) => (has(btf, name) ? [] : what))
    : [`BTF in ${BTF}/vmlinux (CONFIG_DEBUG_INFO_BTF)`];
  const tcx = has(btf, TCX);
  const builtInKfuncs = CONNTRACK_KFUNCS.filter((name) => has(btf, name));
  return { missing, tcx, countsPeerRedirects: tcx && has(btf, PEER_COUNTERS), builtInKfuncs };
}

/** Whether BPF programs can call conntrack, which is a module on most distributions. */
export function conntrackSupport(): ConntrackSupport {
  const [{ builtInKfuncs }, module] = [kernelFeatures(), readBtf('nf_conntrack')];
  const missing = CONNTRACK_KFUNCS.filter(
    (name) => !builtInKfuncs.includes(name) && !has(module, name),
  );
  if (missing.length === 0) return { state: 'usable' };
  if (!existsSync('/sys/module/nf_conntrack')) return { state: 'not-loaded' };
  // Built-in code has this folder too, but no `initstate`.
  const isModule = existsSync('/sys/module/nf_conntrack/initstate');
  return isModule && !module ? { state: 'no-module-btf' } : { state: 'no-kfuncs', missing };
}

/** Names are in the string section, each ended by a zero. */
function has(btf: Buffer | undefined, name: string): boolean {
  return btf?.includes(`\0${name}\0`) ?? false;
}

function readBtf(name: string): Buffer | undefined {
  try {
    return readFileSync(`${BTF}/${name}`);
  } catch (error) {
    if (hasErrno(error, 'ENOENT')) return undefined;
    throw error;
  }
}
