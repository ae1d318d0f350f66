// What a node has pinned, as the kernel tells it and not as Holdfast's commands do.
import { readdirSync, readlinkSync } from 'node:fs';
import { join } from 'node:path';
import { addon } from '../../src/datapath/bpf/addon.ts';
import { Handle } from '../../src/datapath/bpf/handle.ts';
import type { Manifest } from '../../src/datapath/loader/generation.ts';
import type { LabNode } from './node.ts';

export function pinPath(node: LabNode, ...parts: string[]): string {
  return join(node.holdfast.bpfRoot, 'holdfast', ...parts);
}

export function manifestOf(node: LabNode): Manifest {
  return JSON.parse(readlinkSync(pinPath(node, 'current/manifest'))) as Manifest;
}

/** Two snapshots are equal only if no map, program or link has been replaced in between. */
export async function snapshotOf(node: LabNode) {
  return {
    manifest: manifestOf(node),
    maps: await describeAll(pinPath(node, 'current/maps'), addon.mapInfo),
    programs: await describeAll(pinPath(node, 'current/programs'), addon.programInfo),
    links: await describeAll(pinPath(node, 'links'), addon.linkInfo),
  };
}

export async function ifindexOf(node: LabNode, device: string): Promise<number> {
  return parseInt(await node.ip(`link show ${device}`));
}

async function describeAll<T>(
  folder: string,
  describe: (fd: number) => T | Promise<T>,
): Promise<Record<string, T>> {
  const described: Record<string, T> = {};
  for (const name of readdirSync(folder)) {
    const pin = new Handle(addon.openPin(join(folder, name)));
    described[name] = await describe(pin.fd);
    pin.close();
  }
  return described;
}
