// Holdfast's tc filters, for kernels without tcx. They are known by their handle and their name.
import { hasErrno } from '../../errors.ts';
import { be16, encode, s32, struct, u16, u32 } from '../maps/codec.ts';
import { attribute, Attributes, NLM_F_CREATE, NLM_F_EXCL, NLM_F_REPLACE } from './message.ts';
import { dump, request } from './request.ts';

export type Direction = 'ingress' | 'egress';
export const DIRECTIONS: readonly Direction[] = ['ingress', 'egress'];

const RTM = {
  NEWQDISC: 36,
  DELQDISC: 37,
  NEWTFILTER: 44,
  DELTFILTER: 45,
  GETTFILTER: 46,
};
const TCA = { KIND: 1, OPTIONS: 2 };
const TCA_BPF = { FD: 6, NAME: 7, FLAGS: 8, ID: 11 };
const TCA_BPF_FLAG_ACT_DIRECT = 1;
const ETH_P_ALL = u16.read(encode(be16, 3), 0);
const QDISC = { handle: 0xffff0000, parent: 0xfffffff1, info: 0 };
const FILTER_HANDLE = 0x4846;
const FILTER_NAME = 'holdfast';
/** First on the way in, and last on the way out. */
const PLACES = {
  ingress: { parent: 0xfffffff2, priority: 1 },
  egress: { parent: 0xfffffff3, priority: 0xffff },
};

const tcmsg = struct(20, { index: [4, s32], handle: [8, u32], parent: [12, u32], info: [16, u32] });

/** The id of the program in our filter, if there is one. */
export async function filterProgram(
  index: number,
  direction: Direction,
): Promise<number | undefined> {
  for (const filter of await listFilters(index, direction)) {
    const options = new Attributes(filter, tcmsg.size).nested(TCA.OPTIONS);
    const isOurs =
      tcmsg.read(filter, 0).handle === FILTER_HANDLE && options.text(TCA_BPF.NAME) === FILTER_NAME;
    if (isOurs) return options.integer(TCA_BPF.ID);
  }
  return undefined;
}

/** How many filters of other people's there are. */
export async function otherFilters(index: number, direction: Direction): Promise<number> {
  // The kernel lists each priority's classifier too, with no handle.
  const handles = (await listFilters(index, direction)).map((each) => tcmsg.read(each, 0).handle);
  return handles.filter((handle) => handle !== 0 && handle !== FILTER_HANDLE).length;
}

/** Adds our filter, or swaps its program in one step. */
export async function setFilter(
  index: number,
  direction: Direction,
  program: number,
): Promise<void> {
  await ensureQdisc(index);
  await request(
    RTM.NEWTFILTER,
    NLM_F_CREATE | NLM_F_REPLACE,
    ...identifyFilter(index, direction),
    attribute(TCA.OPTIONS, [
      attribute(TCA_BPF.FD, program),
      attribute(TCA_BPF.NAME, FILTER_NAME),
      attribute(TCA_BPF.FLAGS, TCA_BPF_FLAG_ACT_DIRECT),
    ]),
  );
}

/** Takes the qdisc along with the last filter, since it keeps others from adding an `ingress` one. */
export async function removeFilter(index: number, direction: Direction): Promise<void> {
  if ((await filterProgram(index, direction)) === undefined) return;
  await request(RTM.DELTFILTER, 0, ...identifyFilter(index, direction));
  const left = await Promise.all(DIRECTIONS.map((each) => listFilters(index, each)));
  if (left.flat().length === 0) await request(RTM.DELQDISC, 0, ...identifyQdisc(index));
}

async function ensureQdisc(index: number): Promise<void> {
  try {
    await request(RTM.NEWQDISC, NLM_F_CREATE | NLM_F_EXCL, ...identifyQdisc(index));
  } catch (error) {
    if (!hasErrno(error, 'EEXIST')) throw error;
    // An `ingress` qdisc has the same handle, and would run an egress filter on ingress. Asking for
    // a change of nothing makes the kernel compare the kinds.
    await request(RTM.NEWQDISC, 0, ...identifyQdisc(index)).catch((cause: unknown) => {
      if (!hasErrno(cause, 'EINVAL')) throw cause;
      throw new Error(
        'it has an ingress qdisc, as from the CNI bandwidth plugin; sharing needs Linux 6.6',
        { cause },
      );
    });
  }
}

function listFilters(index: number, direction: Direction): Promise<Buffer[]> {
  const { parent } = PLACES[direction];
  return dump(RTM.GETTFILTER, encode(tcmsg, { index, handle: 0, parent, info: 0 }));
}

function identifyQdisc(index: number): Buffer[] {
  return [encode(tcmsg, { index, ...QDISC }), attribute(TCA.KIND, 'clsact')];
}

function identifyFilter(index: number, direction: Direction): Buffer[] {
  const { parent, priority } = PLACES[direction];
  const info = priority * 0x10000 + ETH_P_ALL;
  return [
    encode(tcmsg, { index, handle: FILTER_HANDLE, parent, info }),
    attribute(TCA.KIND, 'bpf'),
  ];
}
