// One program in one place, held there by a pinned link or by a tc filter.
import { closeSync, mkdirSync, openSync, rmSync } from 'node:fs';
import { dirname, join } from 'node:path';
import { hasErrno } from '../../errors.ts';
import { type Hook, nameOfPlace, parsePlace, type Place, SOCKET_CALLS } from './hooks.ts';
import { addon } from '../bpf/addon.ts';
import { Handle } from '../bpf/handle.ts';
import type { Program } from '../bpf/program.ts';
import {
  type Direction,
  filterProgram,
  isFilterMisplaced,
  removeFilter,
  setFilter,
} from '../netlink/clsact.ts';
import { exists, namesIn, type PinFolder, writeNote } from '../bpf/pins.ts';

const BPF_XDP = 37;
export const BPF_TCX = { ingress: 46, egress: 47 };
/** BPF_F_BEFORE and BPF_F_AFTER, relative to nothing: first on the way in, last on the way out. */
const TCX_ORDER = { ingress: 1 << 3, egress: 1 << 4 };
const XDP_MODES = { generic: 1 << 1, native: 1 << 2 };

export interface Attachment {
  readonly place: Place;
  /** The id of the program that the kernel runs there for us, or undefined if it runs none. */
  runningProgram(): Promise<number | undefined>;
  /** Whether another's filter has come to run first. `swap` puts that right too. */
  isMisplaced(): Promise<boolean>;
  /** Each packet meets either the old program or the new one. */
  swap(program: Program): Promise<unknown>;
  /** Returns whether the pin was missing. */
  ensurePinned(): boolean;
  remove(): Promise<void>;
  /** Lets go, leaving the program attached. */
  close(): void;
}

export function openAttachments(folder: PinFolder): Attachment[] {
  return namesIn(folder.links).flatMap((name): Attachment | [] => {
    const place = parsePlace(name);
    const path = join(folder.links, name);
    if (place?.mechanism === 'clsact') return new Filter(place, path);
    try {
      return place ? new Link(place, path, addon.openPin(path)) : [];
    } catch (error) {
      if (hasErrno(error, 'ENOENT')) return []; // An agent has just removed it.
      throw error;
    }
  });
}

export async function attach(folder: PinFolder, hook: Hook, program: Program): Promise<Attachment> {
  const path = join(folder.links, nameOfPlace(hook));
  const attachment =
    hook.mechanism === 'clsact'
      ? new Filter(hook, path)
      : new Link(hook, path, await createLink(hook, program));
  try {
    // A link dies with us until it is pinned. A filter does not, so its note comes first.
    attachment.ensurePinned();
    if (hook.mechanism === 'clsact') await attachment.swap(program);
    return attachment;
  } catch (error) {
    await attachment.remove();
    throw error;
  }
}

async function createLink(hook: Hook, { fd }: Program): Promise<number> {
  if (hook.mechanism === 'xdp') {
    return addon.linkCreate(fd, hook.target, BPF_XDP, XDP_MODES[hook.point]);
  }
  if (hook.mechanism !== 'cgroup') {
    return addon.linkCreate(fd, hook.target, BPF_TCX[hook.point], TCX_ORDER[hook.point]);
  }
  const cgroup = openSync(hook.targetName, 'r');
  try {
    return await addon.linkCreate(fd, cgroup, SOCKET_CALLS[hook.point], 0);
  } finally {
    closeSync(cgroup);
  }
}

function createIfMissing(path: string, create: () => void): boolean {
  if (exists(path)) return false;
  mkdirSync(dirname(path), { recursive: true });
  create();
  return true;
}

class Link extends Handle implements Attachment {
  readonly place: Place;
  readonly #path: string;

  constructor(place: Place, path: string, fd: number) {
    super(fd);
    this.place = place;
    this.#path = path;
  }

  async runningProgram(): Promise<number | undefined> {
    const { target, programId } = await addon.linkInfo(this.fd);
    if (target !== this.place.target) return undefined;
    if (this.place.mechanism !== 'tcx') return programId;
    // A link follows its device into another namespace, and a newcomer may then take the ifindex.
    const running = await addon.attachedPrograms(target, BPF_TCX[this.place.point]);
    return running.includes(programId) ? programId : undefined;
  }

  isMisplaced(): Promise<boolean> {
    return Promise.resolve(false);
  }

  swap(program: Program): Promise<unknown> {
    return addon.linkUpdate(this.fd, program.fd);
  }

  ensurePinned(): boolean {
    return createIfMissing(this.#path, () => this.pin(this.#path));
  }

  async remove(): Promise<void> {
    // Losing its pin would detach it too, but only later, and only if no one else has it open.
    await addon.linkDetach(this.fd);
    rmSync(this.#path, { force: true });
    this.close();
  }
}

/** A filter needs no pin. A note stands in the place of one, so that the filter can be found. */
class Filter implements Attachment {
  readonly place: Place & { readonly point: Direction };
  readonly #path: string;

  constructor(place: Filter['place'], path: string) {
    this.place = place;
    this.#path = path;
  }

  runningProgram(): Promise<number | undefined> {
    return filterProgram(this.place.target, this.place.point);
  }

  isMisplaced(): Promise<boolean> {
    return isFilterMisplaced(this.place.target, this.place.point);
  }

  swap(program: Program): Promise<unknown> {
    return setFilter(this.place.target, this.place.point, program.fd);
  }

  ensurePinned(): boolean {
    return createIfMissing(this.#path, () => writeNote(this.#path, 'tc filter'));
  }

  async remove(): Promise<void> {
    await removeFilter(this.place.target, this.place.point);
    rmSync(this.#path, { force: true });
  }

  close(): void {
    // It holds no descriptor.
  }
}
