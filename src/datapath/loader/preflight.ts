// What the machine must offer, checked before anything is changed.
import { readFileSync, statfsSync, statSync } from 'node:fs';
import { release } from 'node:os';
import { hasErrno, HoldfastError } from '../../errors.ts';
import { kernelFeatures } from './kernel-features.ts';

const BPF_FS_MAGIC = 0xcafe4a11;
const SYSFS_MAGIC = 0x62656572;
const CGROUP2_SUPER_MAGIC = 0x63677270;
const CAPABILITIES = { NET_ADMIN: 12n, SYS_ADMIN: 21n, PERFMON: 38n, BPF: 39n };

export const PRIVILEGE_ADVICE =
  'Run it as root, in a privileged container or one with CAP_SYS_ADMIN and CAP_NET_ADMIN.';

export function hasTcx(): boolean {
  return kernelFeatures().tcx;
}

export function requireKernel(): void {
  const { missing } = kernelFeatures();
  if (missing.length === 0) return;
  throw new HoldfastError(
    'environment',
    `Linux ${release()} lacks ${missing.join(', ')}. ` +
      'Upgrade the kernel, or keep kube-proxy on this node.',
  );
}

export function requirePrivileges(): void {
  const mask = /^CapEff:\s*(\w+)$/m.exec(readFileSync('/proc/self/status', 'utf8'))?.[1] ?? '0';
  const lacks = (name: keyof typeof CAPABILITIES): boolean =>
    ((BigInt(`0x${mask}`) >> CAPABILITIES[name]) & 1n) === 0n;
  // CAP_SYS_ADMIN includes the two that were split from it.
  const needed = lacks('SYS_ADMIN') ? (['BPF', 'PERFMON'] as const) : [];
  const missing = [...needed, 'NET_ADMIN' as const].filter(lacks).map((name) => `CAP_${name}`);
  if (missing.length === 0) return;
  throw new HoldfastError(
    'environment',
    `Holdfast lacks the privileges to manage BPF programs (${missing.join(', ')}). ${PRIVILEGE_ADVICE}`,
  );
}

export function requireBpffs(bpfRoot: string): void {
  if (fileSystemOf(bpfRoot) === BPF_FS_MAGIC) return;
  throw new HoldfastError(
    'environment',
    `${bpfRoot} is not a BPF file system. Mount one on the host with ` +
      `"mount -t bpf bpf ${bpfRoot}", or name one with --bpf-root.`,
  );
}

/** Whether this is the empty folder that the kernel offers for a BPF file system. */
export function isBareMountPoint(bpfRoot: string): boolean {
  return fileSystemOf(bpfRoot) === SYSFS_MAGIC;
}

/** Finds the cgroup whose sockets are the node's. */
export function findCgroup(configured: string | undefined): { id: number; path: string } {
  const path = configured ?? findCgroupMount();
  if (path !== undefined && fileSystemOf(path) === CGROUP2_SUPER_MAGIC) {
    return { id: statSync(path).ino, path };
  }
  const problem = path ? `${path} is not a cgroup2 folder` : 'no cgroup2 file system is mounted';
  throw new HoldfastError(
    'environment',
    `${problem}. Mount one with "mount -t cgroup2 none DIR", and name it with --cgroup-root.`,
  );
}

function findCgroupMount(): string | undefined {
  const unescape = (_: string, octal: string): string => String.fromCharCode(parseInt(octal, 8));
  // A mount that another has covered is still listed.
  return [...readFileSync('/proc/self/mounts', 'utf8').matchAll(/^\S+ (\S+) cgroup2 /gm)]
    .map(([, path = '']) => path.replace(/\\(\d{3})/g, unescape))
    .find((path) => fileSystemOf(path) === CGROUP2_SUPER_MAGIC);
}

function fileSystemOf(path: string): number | undefined {
  try {
    return statfsSync(path).type >>> 0;
  } catch (error) {
    if (hasErrno(error, 'ENOENT', 'ENOTDIR')) return undefined;
    throw error;
  }
}
