// Decides which devices the fast path may bypass. Nothing here has effects.
import type { Hook } from '../attach/hooks.ts';
import type { Interface, Network } from '../attach/network.ts';
import { BypassFlags, FAST_TUNNEL_DEVICES, type TunnelDevice } from '../maps/layout.gen.ts';
import { type Direction, DIRECTIONS } from '../netlink/clsact.ts';

/** These send a frame as it is, with nothing from its route. Hardware has no kind. */
const LINK_KINDS = [undefined, 'veth', 'bond', 'team', 'vlan', 'macvlan'];
/** The fast path leads up to a tunnel's device, and on from it. */
const KNOWN_KINDS: Partial<Record<Interface['framing'], readonly Interface['kind'][]>> = {
  ethernet: [...LINK_KINDS, 'vxlan', 'geneve'],
  raw: ['ipip', 'wireguard', 'tun'],
};

const CHECKSUMS = 'tx-checksum-ip-generic';
/** A device that lacks one of these does the work in software, so packets must not skip it. */
export const OFFLOADS = [
  CHECKSUMS,
  'tx-scatter-gather',
  'tx-tcp-segmentation',
  'tx-tcp6-segmentation',
  'tx-udp-segmentation',
] as const;
export type Offload = (typeof OFFLOADS)[number];

export interface Vxlan {
  readonly port: number;
  readonly sourcePorts: readonly [lowest: number, beyond: number];
  /** It is over IPv4, and puts the same outer headers on all packets for one peer. */
  readonly isPlain: boolean;
}

/** Devices by index. */
export type ByDirection = Readonly<Record<Direction, ReadonlySet<number>>>;

export interface TrafficControl {
  readonly vxlans: ReadonlyMap<number, Vxlan>;
  /** Tunnels that take each packet's outer header from its route, or from a program. */
  readonly external: ReadonlySet<number>;
  /** The device that each stacked one, such as a macvlan, stands on. */
  readonly lowers: ReadonlyMap<number, number>;
  /** Devices with a qdisc that someone chose. */
  readonly shaped: ReadonlySet<number>;
  /** Devices with someone else's tc filter. */
  readonly filtered: ByDirection;
  readonly offloads: ReadonlyMap<number, readonly Offload[]>;
  /** Devices that cut up GSO packets of less than 64 KiB. */
  readonly limitsGso: ReadonlySet<number>;
}

export interface DeviceFacts {
  readonly network: Network;
  readonly tc: TrafficControl;
  readonly foreignPrograms: ByDirection;
  readonly hooks: readonly Pick<Hook, 'mechanism' | 'point' | 'target'>[];
  /** Before Linux 6.7, a packet that skips a veth is missing from the pod's traffic counters. */
  readonly countsPeerRedirects: boolean;
}

export interface DevicePlan {
  /** `BypassFlags` by index, for the devices that have any. */
  readonly flags: ReadonlyMap<number, number>;
  readonly tunnels: readonly TunnelDevice[];
}

export function planDevices(facts: DeviceFacts): DevicePlan {
  const { network, tc, foreignPrograms, hooks } = facts;
  const hooked = new Set(
    hooks.map(({ mechanism, point, target }) => `${mechanism === 'xdp' ? 'xdp' : point} ${target}`),
  );
  const isFiltered = (index: number, direction: Direction): boolean =>
    tc.filtered[direction].has(index) || foreignPrograms[direction].has(index);
  const isBare = (index: number): boolean =>
    !tc.shaped.has(index) && !DIRECTIONS.some((direction) => isFiltered(index, direction));

  const offloadsOf = (index: number): readonly Offload[] => tc.offloads.get(index) ?? [];
  const passesWhole = (index: number): boolean =>
    offloadsOf(index).length === OFFLOADS.length && !tc.limitsGso.has(index);
  const bridgeDoesMore = ({ index, master }: Interface): boolean =>
    master !== undefined && offloadsOf(index).some((each) => !offloadsOf(master).includes(each));

  // A packet also skips the devices between two edges: a bridge, or a macvlan on an uplink.
  const inner = network.interfaces.filter((each) => !network.isEdge(each) && !isBare(each.index));
  const isUnderInnerRules = ({ index, master }: Interface): boolean =>
    inner.some(
      (each) =>
        each.index === master || (each.kind !== 'veth' && tc.lowers.get(each.index) === index),
    );
  const isUnderstood = (device: Interface): boolean =>
    (KNOWN_KINDS[device.framing] ?? []).includes(device.kind) &&
    !tc.external.has(device.index) &&
    (device.master === undefined || network.bridgeOf(device) !== undefined) &&
    DIRECTIONS.every((direction) => hooked.has(`${direction} ${device.index}`)) &&
    !isUnderInnerRules(device);

  const flags = new Map<number, number>();
  const tunnels: TunnelDevice[] = [];
  for (const device of network.interfaces.filter(isUnderstood)) {
    const { index, kind, framing, peerNetns, master } = device;
    const mayEnter = !isFiltered(index, 'egress') && !bridgeDoesMore(device);
    const maySkipQueue = mayEnter && !tc.shaped.has(index);
    const leadsToPod = kind === 'veth' && peerNetns !== undefined && !network.isUplink(device);
    flags.set(
      index,
      (isFiltered(index, 'ingress') ? 0 : BypassFlags.FROM) |
        (mayEnter ? BypassFlags.TO : 0) |
        (maySkipQueue && leadsToPod && passesWhole(index) && facts.countsPeerRedirects
          ? BypassFlags.TO_PEER
          : 0) |
        (maySkipQueue && LINK_KINDS.includes(kind) && hooked.has(`xdp ${index}`)
          ? BypassFlags.TO_XDP
          : 0) |
        (framing === 'raw' ? BypassFlags.TO_RAW : 0) |
        (kind === 'ipip' ? BypassFlags.TO_ROUTED : 0),
    );

    const vxlan = tc.vxlans.get(index);
    if (vxlan?.isPlain && isBare(index) && master === undefined) {
      const [lowestPort, beyond] = vxlan.sourcePorts;
      tunnels.push({
        offloadsChecksums: Number(offloadsOf(index).includes(CHECKSUMS)),
        ifindex: index,
        port: vxlan.port,
        lowestPort,
        portCount: beyond - lowestPort,
      });
    }
  }
  return { flags, tunnels: tunnels.slice(0, FAST_TUNNEL_DEVICES) };
}
