// The checks that the agent itself makes at start-up, and a trial load of the programs.
import { existsSync } from 'node:fs';
import { release } from 'node:os';
import { join } from 'node:path';
import { counted } from '../counted.ts';
import { builtFile } from '../datapath/bpf/addon.ts';
import { BpfObject, closeObject } from '../datapath/bpf/object.ts';
import { loadGeneration } from '../datapath/loader/load.ts';
import {
  findCgroup,
  kernelIsAtLeast,
  requireBpffs,
  requireKernel,
  requirePrivileges,
} from '../datapath/loader/preflight.ts';
import { planUpgrade } from '../datapath/loader/upgrade-plan.ts';
import { failure, type Finding, ok, warning } from './finding.ts';

/** The trial does not need the memory of a real table. */
const TRIAL_FLOWS = 1024;

export function checkKernel(): Finding[] {
  requireKernel();
  if (!existsSync('/sys/kernel/btf/vmlinux')) {
    return [
      failure(
        `Linux ${release()} has no BTF`,
        'use a kernel built with CONFIG_DEBUG_INFO_BTF=y, and mount /sys',
      ),
    ];
  }
  if (kernelIsAtLeast(6, 6)) return [ok(`Linux ${release()}, with BTF and tcx`)];
  return [
    warning(
      `Linux ${release()} has no tcx, so Holdfast uses clsact, which the CNI bandwidth plugin cannot share`,
      'if you use that plugin, upgrade to Linux 6.6',
    ),
  ];
}

export function checkPrivileges(): Finding[] {
  requirePrivileges();
  return [ok('this process may manage BPF programs and network devices')];
}

export function checkBpffs(bpfRoot: string): Finding[] {
  requireBpffs(bpfRoot);
  return [ok(`${bpfRoot} is a BPF file system`)];
}

export function checkCgroup(configured: string | undefined): Finding[] {
  const { path } = findCgroup(configured);
  // Every cgroup but the machine's root has this file.
  if (configured !== undefined || !existsSync(join(path, 'cgroup.type')))
    return [ok(`${path} is a cgroup2 folder`)];
  return [
    warning(
      `${path} is not the machine's root cgroup, so processes outside it would not reach Services`,
      "unless the whole node lives in it, mount the host's cgroup2 root and name it with --cgroup-root",
    ),
  ];
}

/** Nothing is pinned or attached. */
export async function checkPrograms(): Promise<Finding[]> {
  const object = new BpfObject(builtFile('holdfast.bpf.o'));
  const fresh = planUpgrade(object.description.maps, {}, TRIAL_FLOWS, {});
  const loaded = await loadGeneration(object, TRIAL_FLOWS, undefined, fresh);
  closeObject(loaded);
  return [ok(`the kernel accepts all ${counted(loaded.programs.size, 'program')}`)];
}
