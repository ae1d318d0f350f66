// Decides what a new generation takes over from the one before. Nothing here has effects.
import { HoldfastError } from '../../errors.ts';
import type { MapShape } from '../bpf/addon.ts';
import { FLOW_QUEUE_SLACK, TUPLES_PER_FLOW } from '../maps/layout.gen.ts';

export const SERVICE_TABLES = [
  'services',
  'ports',
  'backends',
  'members',
  'source_ranges',
  'schedules',
  'names',
  'tags',
] as const;
export type ServiceTableName = (typeof SERVICE_TABLES)[number];
export type TableSizes = Partial<Record<ServiceTableName, number>>;

export const PREVIOUS_FLOWS = 'previous_flows';
const FLOW_MAPS = ['flows', 'flow_queue', 'flow_census', 'flow_pairs'];

type Shapes = Readonly<Record<string, MapShape>>;

export interface UpgradePlan {
  /** Maps that both generations share. */
  readonly kept: string[];
  /** Maps that are replaced by larger ones, whose entries must be copied. */
  readonly copied: string[];
  /** The size of each map that is created. */
  readonly sizes: Record<string, number>;
  /** The flow table is replaced, and the programs must move its flows. */
  readonly movesFlows: boolean;
}

/** `declared` are the new object's maps, and `pinned` those in use. */
export function planUpgrade(
  declared: Shapes,
  pinned: Shapes,
  maxFlows: number,
  atLeast: TableSizes,
): UpgradePlan {
  const wanted: Record<string, number | undefined> = {
    ...atLeast,
    flows: maxFlows * TUPLES_PER_FLOW,
    flow_queue: maxFlows + FLOW_QUEUE_SLACK,
  };
  const sizeOf = (name: string): number => wanted[name] ?? declared[name]?.maxEntries ?? 0;
  const fits = (name: string): boolean => holdsSameEntries(declared[name], pinned[name]);
  const isSame = (name: string): boolean => fits(name) && pinned[name]?.maxEntries === sizeOf(name);
  const keepsFlows = FLOW_MAPS.every(isSame);

  const plan = { kept: [] as string[], copied: [] as string[], sizes: {} as UpgradePlan['sizes'] };
  for (const name of Object.keys(declared).filter((each) => each !== PREVIOUS_FLOWS)) {
    const old = pinned[name];
    let keep = FLOW_MAPS.includes(name) ? keepsFlows : isSame(name);
    if (old && (SERVICE_TABLES as readonly string[]).includes(name)) {
      if (!fits(name)) throw cannotConvert(name);
      keep = old.maxEntries >= sizeOf(name);
      if (!keep) plan.copied.push(name);
    }
    if (keep) plan.kept.push(name);
    else plan.sizes[name] = sizeOf(name);
  }

  const movesFlows = !keepsFlows && pinned.flows !== undefined;
  if (movesFlows && pinned.flows?.keySize !== declared.flows?.keySize) throw cannotConvert('flows');
  return { ...plan, movesFlows };
}

function holdsSameEntries(a: MapShape | undefined, b: MapShape | undefined): boolean {
  const traits = ['type', 'keySize', 'valueSize', 'flags'] as const;
  return a !== undefined && b !== undefined && traits.every((trait) => a[trait] === b[trait]);
}

function cannotConvert(name: string): HoldfastError {
  return new HoldfastError(
    'conflict',
    `the pinned map ${name} has a layout that this version of Holdfast cannot convert. It goes ` +
      'on serving. Run the version that wrote it, or remove it with "holdfast uninstall".',
  );
}
