// Other people's tc filters and tcx programs. Holdfast's run first on the way in and last on the way
// out, so under BPF NAT these see a request after translation and its reply before.
import { join } from 'node:path';
import { BPF_TCX, openAttachments } from '../../datapath/attach/attachment.ts';
import type { Interface, Network } from '../../datapath/attach/network.ts';
import { addon } from '../../datapath/bpf/addon.ts';
import { namesIn, PinFolder } from '../../datapath/bpf/pins.ts';
import { Program } from '../../datapath/bpf/program.ts';
import { hasTcx } from '../../datapath/loader/preflight.ts';
import { encode, s32, struct, u32 } from '../../datapath/maps/codec.ts';
import { type Direction, DIRECTIONS } from '../../datapath/netlink/clsact.ts';
import { Attributes } from '../../datapath/netlink/message.ts';
import { dump } from '../../datapath/netlink/request.ts';
import type { Dependency } from '../analysis.ts';

const RTM = { GETQDISC: 38, GETTFILTER: 46 };
const TCA = { KIND: 1, OPTIONS: 2 };
const TCA_BPF_NAME = 7;
const TCA_U32_SEL = 5;
const U32_SELECTOR_BYTES = 16;
const CLSACT_PARENT = 0xfffffff1;
const PARENTS = { ingress: 0xfffffff2, egress: 0xfffffff3 };
const tcmsg = struct(20, { index: [4, s32], handle: [8, u32], parent: [12, u32] });

const WHY = "sees a Service's traffic with the backend's address";
const HARM =
  'a policy that it enforces may cut a pod off from Services, or admit what it should not';

export function podDevices(network: Network): Interface[] {
  return network.interfaces.filter(
    (device) =>
      device.peerNetns !== undefined && network.isEdge(device) && !network.isUplink(device),
  );
}

export async function readFilters(network: Network): Promise<Dependency[]> {
  const qdiscs = (await dump(RTM.GETQDISC, Buffer.alloc(tcmsg.size))).map((each) =>
    tcmsg.read(each, 0),
  );
  const hooked = new Set(
    qdiscs.flatMap(({ index, parent }) => (parent === CLSACT_PARENT ? index : [])),
  );
  const pods = new Set(podDevices(network));
  const found = [];
  for (const device of network.interfaces.filter(
    (each) => hooked.has(each.index) && network.isEdge(each),
  )) {
    const isPods = pods.has(device);
    for (const direction of isPods ? DIRECTIONS : (['ingress'] as const)) {
      const question = encode(tcmsg, {
        index: device.index,
        handle: 0,
        parent: PARENTS[direction],
      });
      for (const filter of await dump(RTM.GETTFILTER, question)) {
        const name = nameIfSelective(filter, isPods);
        if (name)
          found.push({
            what: `tc filter ${name} on ${device.name} ${direction}`,
            why: WHY,
            harm: HARM,
          });
      }
    }
  }
  return found;
}

/** Undefined for our own, and for one that takes every packet alike, as the bandwidth plugin's does. */
function nameIfSelective(filter: Buffer, isPods: boolean): string | undefined {
  // The kernel lists each priority's classifier too, with no handle.
  if (tcmsg.read(filter, 0).handle === 0) return undefined;
  const attributes = new Attributes(filter, tcmsg.size);
  const [kind, options] = [attributes.text(TCA.KIND), attributes.nested(TCA.OPTIONS)];
  if (kind === 'u32')
    return options.bytes(TCA_U32_SEL)?.subarray(U32_SELECTOR_BYTES).some(Boolean)
      ? kind
      : undefined;
  if (kind !== 'bpf') return kind === 'matchall' ? undefined : kind;
  const name = options.text(TCA_BPF_NAME) ?? '';
  return isPods && name !== 'holdfast' ? `bpf "${name}"` : undefined;
}

/** A tcx program comes and goes with no event. */
export class TcxPrograms {
  readonly #folder: PinFolder;
  #isOurs = new Map<number, boolean>();

  constructor(bpfRoot: string) {
    this.#folder = new PinFolder(bpfRoot);
  }

  async read(devices: readonly Interface[]): Promise<Dependency[]> {
    if (devices.length === 0 || !hasTcx()) return [];
    let attached = await attachedTo(devices);
    if (attached.some(({ id }) => !this.#isOurs.has(id))) {
      // Asked on both sides of a second look, so that an upgrade in between cannot mislead.
      const before = await this.#ownPrograms();
      attached = await attachedTo(devices);
      const own = new Set([...before, ...(await this.#ownPrograms())]);
      this.#isOurs = new Map(attached.map(({ id }) => [id, own.has(id)]));
    }
    return attached
      .filter(({ id }) => !this.#isOurs.get(id))
      .map(({ id, index, direction }) => {
        const device = devices.find((each) => each.index === index)?.name ?? index;
        return { what: `tcx program ${id} on ${device} ${direction}`, why: WHY, harm: HARM };
      });
  }

  /** The pinned programs, and those of an earlier build that our links still run. */
  async #ownPrograms(): Promise<(number | undefined)[]> {
    const pinned = [this.#folder.current, this.#folder.staging].flatMap((generation) => {
      const folder = join(generation, 'programs');
      return namesIn(folder).map((name) => {
        const program = Program.open(join(folder, name));
        program.close();
        return program.info.id;
      });
    });
    const attachments = openAttachments(this.#folder);
    try {
      const links = attachments.filter(({ place }) => place.mechanism === 'tcx');
      return [...pinned, ...(await Promise.all(links.map((link) => link.runningProgram())))];
    } finally {
      for (const attachment of attachments) attachment.close();
    }
  }
}

async function attachedTo(
  devices: readonly Interface[],
): Promise<{ index: number; id: number; direction: Direction }[]> {
  const indexes = devices.map(({ index }) => index);
  const lists = DIRECTIONS.map(async (direction) =>
    (await addon.programsOnDevices(indexes, BPF_TCX[direction])).map((program) => ({
      ...program,
      direction,
    })),
  );
  return (await Promise.all(lists)).flat();
}
