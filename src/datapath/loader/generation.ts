import { mkdirSync } from 'node:fs';
import { join } from 'node:path';
import { isDeepStrictEqual } from 'node:util';
import { HoldfastError } from '../../errors.ts';
import { addon } from '../bpf/addon.ts';
import type { Handle } from '../bpf/handle.ts';
import { BpfMap } from '../bpf/map.ts';
import type { LoadedObject } from '../bpf/object.ts';
import { Program } from '../bpf/program.ts';
import { exists, namesIn, type PinFolder, readNote, writeNote } from '../bpf/pins.ts';
import { currentMapName } from '../maps/former-names.ts';

/** What is loaded only once the node needs it, and from then on for as long as the pins last. */
export type Feature = 'bpf-nat' | 'dsr' | 'raw-devices';

export interface Manifest {
  /** The version of everything stored, this manifest included. */
  readonly layout: number;
  /** A hash of the object that the programs came from. */
  readonly build: string;
  readonly maxFlows: number;
  /** Of the flow table's hash. Layout 1 has none. */
  readonly flowSeed?: number;
  /** Whether the nf_conntrack module was loaded when the programs were. */
  readonly conntrackModule: boolean;
  /** Before layout 3, all that there were. */
  readonly features?: readonly Feature[];
  /** The programs also use an earlier flow table, whose flows have yet to be moved. */
  readonly movingFlows: boolean;
  /** The cookie of the network namespace that the links belong in. */
  readonly netns: string;
  readonly maps: readonly string[];
  readonly programs: readonly string[];
}

/** One load of the programs, with the maps that they use. */
export interface Generation extends LoadedObject {
  readonly manifest: Manifest;
}

/** Undefined if nothing is pinned. Refuses a layout later than `knownLayout`. */
export function readManifest(folder: PinFolder, knownLayout: number): Manifest | undefined {
  if (!exists(folder.current)) return undefined;
  const manifest = readNote(join(folder.current, 'manifest')) as Manifest | null | undefined;
  if (manifest && manifest.layout >= 1 && manifest.layout <= knownLayout) return manifest;
  throw new HoldfastError(
    'conflict',
    `the pins in ${folder.path} have ${manifest ? `layout ${manifest.layout}` : 'an unknown layout'}, ` +
      `and this version of Holdfast knows up to layout ${knownLayout}. They are untouched, and ` +
      'go on serving. Run the version that wrote them, or remove them with "holdfast uninstall".',
  );
}

/** An ifindex means another device in another namespace, so links make no sense from there. */
export function requireThisNetns(folder: PinFolder, manifest: Manifest): void {
  if (manifest.netns === String(addon.netnsCookie())) return;
  throw new HoldfastError(
    'conflict',
    `the pins in ${folder.path} belong to another network namespace. ` +
      "Run Holdfast in the node's own (hostNetwork: true), or use another --bpf-root.",
  );
}

/** Opens whichever of the pins are there. */
export function openGeneration(folder: PinFolder, manifest: Manifest): Generation {
  const openAll = <T>(kind: string, open: (path: string) => T): Map<string, T> => {
    const directory = join(folder.current, kind);
    return new Map(namesIn(directory).map((name) => [name, open(join(directory, name))]));
  };
  const maps = openAll('maps', (path) => BpfMap.open(path));
  return {
    manifest: { ...manifest, maps: manifest.maps.map(currentMapName) },
    maps: new Map([...maps].map(([name, map]) => [currentMapName(name), map])),
    programs: openAll('programs', (path) => Program.open(path)),
  };
}

export function isComplete({ manifest, maps, programs }: Generation): boolean {
  return (
    manifest.maps.every((name) => maps.has(name)) &&
    manifest.programs.every((name) => programs.has(name))
  );
}

export function pinGeneration(folder: PinFolder, { manifest, maps, programs }: Generation): void {
  folder.commit((staging) => {
    const pinAll = (kind: string, handles: ReadonlyMap<string, Handle>): void => {
      mkdirSync(join(staging, kind));
      for (const [name, handle] of handles) handle.pin(join(staging, kind, name));
    };
    pinAll('maps', maps);
    pinAll('programs', programs);
    writeNote(join(staging, 'manifest'), manifest);
  });
}

export function isPinned(folder: PinFolder, { manifest }: Generation): boolean {
  const hasAll = (kind: 'maps' | 'programs'): boolean =>
    manifest[kind].every((name) => exists(join(folder.current, kind, name)));
  const pinned = readNote(join(folder.current, 'manifest'));
  return isDeepStrictEqual(pinned, manifest) && hasAll('maps') && hasAll('programs');
}
