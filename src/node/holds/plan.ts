// Decides which flows must stay on the stack, and for whom. Nothing here has effects.
import type { Interface, Network } from '../../datapath/attach/network.ts';
import { ALL_TRAFFIC, type Hold, type HoldReason } from '../../datapath/fastpath/holds.ts';
import type { Accounting, Capture } from '../observe/listeners.ts';
import type { OpaqueHook } from '../observe/opaque-hooks.ts';
import type { Table } from '../observe/rules/model.ts';
import { MergedHolds } from './merge.ts';

export interface HoldFacts {
  readonly network: Network;
  /** The device that each stacked one stands on. */
  readonly lowers: ReadonlyMap<number, number>;
  readonly xdpDevices: ReadonlySet<number>;
  readonly ofRules: readonly Hold[];
  readonly opaqueHooks: readonly OpaqueHook[];
  readonly captures: readonly Capture[];
  readonly accounting: Accounting;
  readonly calico: CalicoTraits;
}

export interface CalicoTraits {
  readonly isPresent: boolean;
  readonly logsFlows: boolean;
}

/** The widest come first, and there are no more than the programs have room for. */
export function planHolds(facts: HoldFacts, despite: readonly HoldReason[]): Hold[] {
  const holds = [
    ...facts.ofRules,
    ...facts.opaqueHooks.map(({ cause, seesForwarded }): Hold => ({
      reason: 'rules',
      cause,
      traffic: seesForwarded ? ALL_TRAFFIC : ['tunnel'],
    })),
    ...holdsOfAccounting(facts),
    ...facts.captures.flatMap((capture) => holdsOfCapture(capture, facts)),
  ].filter(({ reason }) => !despite.includes(reason));
  const atEdges = new MergedHolds();
  for (const hold of holds) {
    if (hold.device === undefined) atEdges.add(hold);
    else
      for (const { index } of edgesOf(hold.device, facts)) atEdges.add({ ...hold, device: index });
  }
  return atEdges.fitted().sort((a, b) => narrowness(a) - narrowness(b));
}

export function calicoTraitsOf(tables: readonly Table[]): CalicoTraits {
  const chains = tables.flatMap(({ place, chains }) =>
    [...chains].filter(([name]) => name.startsWith('cali-') || place.endsWith(' calico')),
  );
  const logsFlows = chains.some(([, rules]) =>
    rules.some(({ actions }) => actions.some(({ name }) => name === 'NFLOG' || name === 'nflog')),
  );
  return { isPresent: chains.length > 0, logsFlows };
}

function holdsOfAccounting({ accounting, calico }: HoldFacts): Hold[] {
  if (!accounting.isOn) return [];
  const hold = (why = ''): Hold[] => [
    { reason: 'accounting', cause: `nf_conntrack_acct is 1${why}`, traffic: ALL_TRAFFIC },
  ];
  // Felix turns accounting on whether or not anything reads the counts.
  if (!calico.isPresent) return hold();
  if (calico.logsFlows || accounting.hasFlowLogReader)
    return hold(", and Calico's flow logs are on");
  return accounting.hasEventListener ? hold(", and a program listens to conntrack's events") : [];
}

function holdsOfCapture({ device, seesAllProtocols, inode }: Capture, facts: HoldFacts): Hold[] {
  const { network, xdpDevices } = facts;
  const on = network.interfaces.find(({ index }) => index === device);
  const cause = `a packet socket (inode ${inode}) captures on ${on?.name ?? 'any'}`;
  const hold: Hold = { reason: 'capture', cause, traffic: ALL_TRAFFIC, device };
  if (!on) return device === undefined ? [hold] : [];
  if (on.framing === 'raw') return seesAllProtocols ? [] : [hold];
  if (on.framing !== 'ethernet') return [];
  // Such a socket on an uplink comes before tc, and after a redirect. DHCP clients keep one open.
  const isSkipped = on.kind === 'vxlan' || xdpDevices.has(on.index) || !network.isUplink(on);
  return isSkipped || !seesAllProtocols ? [hold] : [];
}

/** The programs know a flow's devices only at the node's edges: a bridge's ports stand for it. */
function edgesOf(index: number, { network, lowers }: HoldFacts): Interface[] {
  const device = network.interfaces.find((each) => each.index === index);
  if (!device || network.isEdge(device)) return device ? [device] : [];
  return network.interfaces.filter(
    (each) => network.isEdge(each) && (each.master === index || each.index === lowers.get(index)),
  );
}

function narrowness({ traffic, family, protocol, address, ports, device }: Hold): number {
  const conditions = [family, protocol, address, ports, device].filter(Boolean).length;
  return (traffic.includes('answered') ? 0 : 10) + conditions;
}
