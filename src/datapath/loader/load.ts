// Loads a new generation beside the one that is serving, which it does not disturb.
import { randomInt } from 'node:crypto';
import { existsSync } from 'node:fs';
import { release } from 'node:os';
import { hasErrno, HoldfastError, messageOf } from '../../errors.ts';
import { RAW_PROGRAMS } from '../attach/hooks.ts';
import { addon } from '../bpf/addon.ts';
import type { BpfMap } from '../bpf/map.ts';
import { type BpfObject, closeObject, type LoadedObject } from '../bpf/object.ts';
import { encode } from '../maps/codec.ts';
import { loadOptionsCodec } from '../maps/layout.gen.ts';
import type { Feature, Generation } from './generation.ts';
import { deferTo, previousMapsOf } from './flow-migration.ts';
import { conntrackSupport } from './kernel-features.ts';
import { flowTableOf } from './map-sizes.ts';
import { PRIVILEGE_ADVICE } from './preflight.ts';
import { trackShortCutFlows } from './short-cut-flows.ts';
import { MIGRATION_MAPS, type UpgradePlan } from './upgrade-plan.ts';

const NO_TABLE = { maxFlows: 0, buckets: 0, numberBits: 0, seed: 0 };
const VERIFIER_LOG = /prog '(\w+)': -- BEGIN PROG LOAD LOG --\n(.*)\n-- END PROG LOAD LOG/s;
const REFUSED_READ = /(unknown func|cannot use helper) bpf_probe_read/;

/** Lockdown lasts until the next boot. */
let foundLockdown = false;

export function layoutOf(object: BpfObject): number {
  return object.description.enumerators.LAYOUT_VERSION ?? 0;
}

/** On a node that has just booted, the module may come after the agent. */
export function hasConntrackModule(): boolean {
  return existsSync('/sys/kernel/btf/nf_conntrack');
}

export async function loadGeneration(
  object: BpfObject,
  maxFlows: number,
  old: Generation | undefined,
  { kept, copied, sizes, movesFlows }: UpgradePlan,
  features: ReadonlySet<Feature>,
): Promise<Generation> {
  const oldMaps = old?.maps ?? new Map<string, BpfMap>();
  const reuse = Object.fromEntries([...oldMaps].filter(([name]) => kept.includes(name)));
  const previous = old && movesFlows ? previousMapsOf(old) : {};
  const movingFlows = Object.keys(previous).length > 0;
  Object.assign(reuse, previous);
  // It outlives the table, since it also gives an evicted UDP flow its backend and port again.
  const flowSeed = old?.manifest.flowSeed ?? randomInt(2 ** 32);
  const conntrackModule = hasConntrackModule();
  const options = {
    flows: flowTableOf(maxFlows, flowSeed),
    previous:
      old && previous.previous_flows ? flowTableOf(old.manifest.maxFlows, flowSeed) : NO_TABLE,
    weakOrdering: Number(process.arch !== 'x64'),
    movesFlows: Number(movingFlows),
    hasConntrack: Number(conntrackSupport().state === 'usable'),
    hasDsr: Number(features.has('dsr')),
    hasBpfNat: Number(features.has('bpf-nat')),
  };
  const without = features.has('raw-devices') ? [] : RAW_PROGRAMS;

  let loaded: LoadedObject | undefined;
  try {
    loaded = await despiteLockdown((isLockedDown) => {
      const encoded = encode(loadOptionsCodec, { ...options, isLockedDown: Number(isLockedDown) });
      return object.load({ sizes, reuse, constants: { options: encoded }, without });
    });
    for (const name of copied) {
      for await (const batch of oldMaps.get(name)?.batches() ?? []) {
        loaded.maps.get(name)?.update(batch);
      }
    }
    if (old && old.manifest.layout < 3) await trackShortCutFlows(old);
    if (old && movingFlows) deferTo(old, loaded);
  } catch (error) {
    if (loaded) closeObject(loaded, old);
    throw explainRefusal(error);
  }
  for (const name of MIGRATION_MAPS) {
    if (name in previous || (movingFlows && name === 'previous_programs')) continue;
    loaded.maps.get(name)?.close();
    loaded.maps.delete(name);
  }

  const manifest = {
    layout: layoutOf(object),
    build: object.id,
    maxFlows,
    conntrackModule,
    features: [...features],
    flowSeed,
    movingFlows,
    netns: String(addon.netnsCookie()),
    maps: [...loaded.maps.keys()],
    programs: [...loaded.programs.keys()],
  };
  return { ...loaded, manifest };
}

/** Only the verifier can tell: a pod does not see securityfs, and another LSM may forbid the same. */
async function despiteLockdown(
  load: (isLockedDown: boolean) => Promise<LoadedObject>,
): Promise<LoadedObject> {
  try {
    return await load(foundLockdown);
  } catch (error) {
    if (foundLockdown || !REFUSED_READ.test(detailOf(error))) throw error;
    foundLockdown = true;
    return load(true);
  }
}

function detailOf(error: unknown): string {
  return error instanceof Error && 'detail' in error ? String(error.detail).trim() : '';
}

function explainRefusal(cause: unknown): HoldfastError {
  const detail = detailOf(cause);
  const unchanged = 'Nothing has changed, and what was attached goes on serving.';
  const [, program, log] = VERIFIER_LOG.exec(detail) ?? [];
  if (program !== undefined && log !== undefined) {
    // The reason is the last line before the statistics.
    const reason = log.split('\n').findLast((line) => line && !line.startsWith('processed '));
    return new HoldfastError(
      'kernel',
      `the verifier of Linux ${release()} refused the program ${program}: ${reason ?? messageOf(cause)}. ` +
        `${unchanged} Go back to a version of Holdfast that loads, and report this message.`,
      { cause },
    );
  }

  const reason = detail.split('\n')[0] || messageOf(cause);
  let advice = 'Check the kernel with "holdfast doctor".';
  if (hasErrno(cause, 'EPERM')) advice = PRIVILEGE_ADVICE;
  if (hasErrno(cause, 'ENOMEM')) advice = "Raise the agent's memory limit, or lower --min-flows.";
  return new HoldfastError(
    'kernel',
    `cannot load the datapath (${reason}). ${unchanged} ${advice}`,
    {
      cause,
    },
  );
}
