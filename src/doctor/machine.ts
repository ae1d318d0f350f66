// The checks that the agent itself makes at start-up, and a trial load of the programs.
import { existsSync } from 'node:fs';
import { release } from 'node:os';
import { join } from 'node:path';
import { counted } from '../counted.ts';
import { builtFile } from '../datapath/bpf/addon.ts';
import { BpfObject, closeObject } from '../datapath/bpf/object.ts';
import { conntrackSupport } from '../datapath/loader/kernel-features.ts';
import { loadGeneration } from '../datapath/loader/load.ts';
import {
  findCgroup,
  hasTcx,
  isBareMountPoint,
  requireBpffs,
  requireKernel,
  requirePrivileges,
} from '../datapath/loader/preflight.ts';
import { planUpgrade } from '../datapath/loader/upgrade-plan.ts';
import { type Finding, ok, warning } from './finding.ts';

/** The trial does not need the memory of a real table. */
const TRIAL_FLOWS = 1024;

export function checkKernel(): Finding[] {
  requireKernel();
  const hooks = hasTcx()
    ? ok(`Linux ${release()}, with BTF and tcx`)
    : warning(
        `Linux ${release()} has no tcx, so Holdfast uses clsact, which the CNI bandwidth plugin cannot share`,
        'if you use that plugin, upgrade to Linux 6.6',
      );
  return [hooks, ...checkConntrack()];
}

function checkConntrack(): Finding[] {
  const support = conntrackSupport();
  const effect =
    'so Holdfast cannot see the connections that kube-proxy made, and would break them';
  switch (support.state) {
    case 'usable':
      return [];
    case 'not-loaded':
      return [
        warning(
          'the nf_conntrack module is not loaded, so its BTF was not checked',
          'run "modprobe nf_conntrack", and then doctor again',
        ),
      ];
    case 'no-module-btf':
      return [
        warning(
          `the nf_conntrack module has no BTF, ${effect}`,
          'use a kernel built with CONFIG_DEBUG_INFO_BTF_MODULES=y, or drain the node first',
        ),
      ];
    case 'no-kfuncs':
      return [
        warning(
          `conntrack lacks ${support.missing.join(', ')} (Linux 6.0), ${effect}`,
          'upgrade the kernel, or drain the node first',
        ),
      ];
  }
}

export function checkPrivileges(): Finding[] {
  requirePrivileges();
  return [ok('this process may manage BPF programs and network devices')];
}

export function checkBpffs(bpfRoot: string): Finding[] {
  if (isBareMountPoint(bpfRoot)) {
    const fix = `the shipped pod mounts one; without it, run "mount -t bpf bpf ${bpfRoot}"`;
    return [warning(`no BPF file system is mounted at ${bpfRoot}`, fix)];
  }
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
  // With room for DSR, its code is verified too.
  const fresh = planUpgrade(object.description.maps, {}, TRIAL_FLOWS, { dsr_ports: 2 });
  const loaded = await loadGeneration(
    object,
    TRIAL_FLOWS,
    undefined,
    fresh,
    new Set(['bpf-nat', 'raw-devices']),
  );
  closeObject(loaded);
  return [ok(`the kernel accepts all ${counted(loaded.programs.size, 'program')}`)];
}
