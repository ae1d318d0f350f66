// Loads a new generation beside the one that is serving, which it does not disturb.
import { existsSync } from 'node:fs';
import { release } from 'node:os';
import { hasErrno, HoldfastError, messageOf } from '../../errors.ts';
import { addon } from '../bpf/addon.ts';
import type { BpfMap } from '../bpf/map.ts';
import { type BpfObject, closeObject, type LoadedObject } from '../bpf/object.ts';
import { encode } from '../maps/codec.ts';
import { loadOptionsCodec } from '../maps/layout.gen.ts';
import type { Generation } from './generation.ts';
import { PRIVILEGE_ADVICE } from './preflight.ts';
import { PREVIOUS_FLOWS, type UpgradePlan } from './upgrade-plan.ts';

const VERIFIER_LOG = /prog '(\w+)': -- BEGIN PROG LOAD LOG --\n(.*)\n-- END PROG LOAD LOG/s;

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
  old: LoadedObject | undefined,
  { kept, copied, sizes, movesFlows }: UpgradePlan,
): Promise<Generation> {
  const oldMaps = old?.maps ?? new Map<string, BpfMap>();
  const reuse = Object.fromEntries([...oldMaps].filter(([name]) => kept.includes(name)));
  const oldFlows = movesFlows ? oldMaps.get('flows') : undefined;
  if (oldFlows) reuse[PREVIOUS_FLOWS] = oldFlows;
  const conntrackModule = hasConntrackModule();
  const options = encode(loadOptionsCodec, {
    maxFlows,
    previousFlowSize: oldFlows?.info.valueSize ?? 0,
    hasConntrack: Number(await addon.kernelHasFunction('bpf_skb_ct_lookup', 'nf_conntrack')),
  });

  let loaded: LoadedObject | undefined;
  try {
    loaded = await object.load({ sizes, reuse, constants: { options } });
    for (const name of copied) {
      for await (const batch of oldMaps.get(name)?.batches() ?? []) {
        loaded.maps.get(name)?.update(batch);
      }
    }
    if (oldFlows) await saturate(oldMaps.get('flow_pairs'));
  } catch (error) {
    if (loaded) closeObject(loaded, old);
    throw explainRefusal(error);
  }
  if (!oldFlows) {
    loaded.maps.get(PREVIOUS_FLOWS)?.close();
    loaded.maps.delete(PREVIOUS_FLOWS);
  }

  const manifest = {
    layout: layoutOf(object),
    build: object.id,
    maxFlows,
    conntrackModule,
    movingFlows: movesFlows,
    netns: String(addon.netnsCookie()),
    maps: [...loaded.maps.keys()],
    programs: [...loaded.programs.keys()],
  };
  return { ...loaded, manifest };
}

/**
 * The new programs add flows to the old table without counting them in its filter, so that must let
 * everything through. No byte is zero, so neither is a counter that is read while it is written.
 */
async function saturate(filter: BpfMap | undefined): Promise<void> {
  for await (const { keys, values } of filter?.batches() ?? []) {
    filter?.update({ keys, values: values.fill(0x40) });
  }
}

function explainRefusal(cause: unknown): HoldfastError {
  const detail = cause instanceof Error && 'detail' in cause ? String(cause.detail).trim() : '';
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
