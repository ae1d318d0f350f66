// Reads what else is on the node's devices, which a packet on the fast path would miss.
import { readFileSync } from 'node:fs';
import { BPF_TCX } from '../../datapath/attach/attachment.ts';
import { addon } from '../../datapath/bpf/addon.ts';
import type { ByDirection, TrafficControl, Vxlan } from '../../datapath/fastpath/devices.ts';
import { s32, struct, u32 } from '../../datapath/maps/codec.ts';
import { type Direction, DIRECTIONS, otherFilters } from '../../datapath/netlink/clsact.ts';
import { attribute, Attributes } from '../../datapath/netlink/message.ts';
import { dump } from '../../datapath/netlink/request.ts';
import { readOffloads } from './offloads.ts';

const RTM = { GETLINK: 18, GETQDISC: 38 };
const IFLA = { LINK: 5, LINKINFO: 18, EXT_MASK: 29, GSO_MAX_SEGS: 40, GSO_MAX_SIZE: 41 };
const FULL_GSO = { segments: 65_535, bytes: 65_536 };
const IFLA_INFO = { KIND: 1, DATA: 2 };
const RTEXT_FILTER_SKIP_STATS = 0x8;
const VXLAN = { TOS: 6, PORT_RANGE: 10, PORT: 15, DF: 29 };
const COLLECT_METADATA: Readonly<Record<string, number>> = { vxlan: 25, geneve: 6, ipip: 19 };
/** PROXY, RSC, GROUP6, LOCAL6, REMCSUM_TX, REMCSUM_RX, GBP, GPE and TTL_INHERIT. */
const VXLAN_SPECIALITIES = [11, 12, 16, 17, 21, 22, 23, 27, 28];
const INHERIT = { TOS: 1, DF: 2 };
const TCA_KIND = 1;

const ifinfomsg = struct(16, { index: [4, s32] });
const tcmsg = struct(20, { index: [4, s32], handle: [8, u32] });

export async function readTrafficControl(): Promise<TrafficControl> {
  return { ...(await readLinks()), ...(await readQdiscs()), offloads: await readOffloads() };
}

/** Devices with a tcx program that is not among `own`. These come and go with no event. */
export async function readForeignPrograms(
  indexes: readonly number[],
  own: ReadonlySet<number>,
): Promise<ByDirection> {
  const read = async (direction: Direction): Promise<Set<number>> => {
    const programs = await addon.programsOnDevices(indexes, BPF_TCX[direction]);
    return new Set(programs.flatMap(({ index, id }) => (own.has(id) ? [] : index)));
  };
  return { ingress: await read('ingress'), egress: await read('egress') };
}

async function readLinks(): Promise<
  Pick<TrafficControl, 'vxlans' | 'external' | 'lowers' | 'limitsGso'>
> {
  const [limitsGso, external] = [new Set<number>(), new Set<number>()];
  const [vxlans, lowers] = [new Map<number, Vxlan>(), new Map<number, number>()];
  const mask = attribute(IFLA.EXT_MASK, RTEXT_FILTER_SKIP_STATS);
  for (const link of await dump(RTM.GETLINK, Buffer.alloc(ifinfomsg.size), mask)) {
    const { index } = ifinfomsg.read(link, 0);
    const attributes = new Attributes(link, ifinfomsg.size);
    const [info, lower] = [attributes.nested(IFLA.LINKINFO), attributes.integer(IFLA.LINK)];
    const [segments = 0, bytes = 0] = [IFLA.GSO_MAX_SEGS, IFLA.GSO_MAX_SIZE].map((type) =>
      attributes.integer(type),
    );
    if (segments < FULL_GSO.segments || bytes < FULL_GSO.bytes) limitsGso.add(index);
    if (lower !== undefined) lowers.set(index, lower);
    const kind = info.text(IFLA_INFO.KIND) ?? '';
    const metadata = COLLECT_METADATA[kind];
    if (metadata && isSet(info.nested(IFLA_INFO.DATA), metadata)) external.add(index);
    if (kind === 'vxlan') vxlans.set(index, vxlanOf(info.nested(IFLA_INFO.DATA)));
  }
  return { vxlans, external, lowers, limitsGso };
}

/** An option is a flag with no payload, or a number or address that is zero when unset. */
function isSet(options: Attributes, type: number): boolean {
  const value = options.bytes(type);
  return value !== undefined && (value.length === 0 || value.some(Boolean));
}

function vxlanOf(options: Attributes): Vxlan {
  const range = options.bytes(VXLAN.PORT_RANGE) ?? Buffer.alloc(4);
  const [lowest, beyond] = [range.readUInt16BE(0), range.readUInt16BE(2)];
  return {
    port: options.bigEndian(VXLAN.PORT) ?? 0,
    sourcePorts: lowest < beyond ? [lowest, beyond] : localPortRange(),
    isPlain:
      !VXLAN_SPECIALITIES.some((type) => isSet(options, type)) &&
      options.bigEndian(VXLAN.TOS) !== INHERIT.TOS &&
      options.bigEndian(VXLAN.DF) !== INHERIT.DF,
  };
}

function localPortRange(): [number, number] {
  const text = readFileSync('/proc/sys/net/ipv4/ip_local_port_range', 'utf8');
  const [lowest = 0, highest = 0] = text.split(/\s+/).map(Number);
  return [lowest, highest];
}

async function readQdiscs(): Promise<Pick<TrafficControl, 'shaped' | 'filtered'>> {
  const shaped = new Set<number>();
  const filtered = { ingress: new Set<number>(), egress: new Set<number>() };
  for (const qdisc of await dump(RTM.GETQDISC, Buffer.alloc(tcmsg.size))) {
    const { index, handle } = tcmsg.read(qdisc, 0);
    const kind = new Attributes(qdisc, tcmsg.size).text(TCA_KIND);
    if (kind === 'clsact' || kind === 'ingress') {
      for (const direction of kind === 'clsact' ? DIRECTIONS : ([kind] as const)) {
        if ((await otherFilters(index, direction)) > 0) filtered[direction].add(index);
      }
    } else if (handle !== 0) {
      // The qdiscs that the kernel adds by itself have no handle.
      shaped.add(index);
    }
  }
  return { shaped, filtered };
}
