import { readdirSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import { PinnedDatapath } from '../src/datapath/loader/pinned.ts';
import type { LabNode } from '../test/lab/node.ts';

function numberIn(file: string, label: string): number {
  const line = readFileSync(file, 'utf8')
    .split('\n')
    .find((each) => each.startsWith(label));
  if (!line) throw new Error(`${file} has no ${label}`);
  return parseInt(line.slice(label.length));
}

/** The most that a process has ever had resident. */
export function peakMebibytes(pid: number): number {
  return numberIn(`/proc/${pid}/status`, 'VmHWM:') / 2 ** 10;
}

/** What the kernel says that a node's pinned maps take up. */
export function mapMebibytes(node: LabNode): number {
  const pins = new PinnedDatapath(node.holdfast.bpfRoot);
  const names = readdirSync(join(pins.folder.current, 'maps'));
  const sizes = names.map((name) => numberIn(`/proc/self/fdinfo/${pins.map(name).fd}`, 'memlock:'));
  pins.close();
  return sizes.reduce((sum, bytes) => sum + bytes) / 2 ** 20;
}
