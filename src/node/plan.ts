// What is wanted and what was observed -> the steps to take now. Nothing here has effects.
//
// A step is planned only when all that it rests on has been observed, and each can be repeated. So
// a kill or a failure anywhere leaves a state from which the next plan goes on.
import type { NatMode, NodeMode } from '../config/agent-config.ts';
import type { HandBackState } from '../datapath/loader/datapath.ts';
import type { PortClaim } from '../health/ports.ts';
import type { Family } from '../net/address.ts';
import type { NatTableState } from '../sync/writers/netfilter-nat.ts';
import { isGone, type KubeProxy, whyNotServing } from './observe/kube-proxy-verdict.ts';

export type NodeStep =
  | 'describe'
  | 'tune-kernel'
  | 'start-keeper'
  | 'write-table'
  | 'switch-nat'
  | 'attach'
  | 'empty-table'
  | 'write-accept-rules'
  | 'take-over'
  | 'verify'
  | 'check-tags'
  | 'end-sessions'
  | 'probe'
  | 'renew-fast-path'
  | 'grow-flow-table'
  | 'hand-back'
  | 'detach'
  | 'remove-table'
  | 'stop-keeper'
  | 'remove-accept-rules'
  | 'remove-keep-nat'
  | 'enter-mode'
  | 'examine'
  | 'claim-ports'
  | 'renew-failover';

/** These take seconds, or wait for other programs. The loop goes on with others meanwhile. */
export const BACKGROUND_STEPS: readonly NodeStep[] = [
  ...(['start-keeper', 'write-table', 'empty-table', 'check-tags', 'probe'] as const),
  ...(['write-accept-rules', 'take-over', 'remove-table', 'remove-accept-rules'] as const),
  'end-sessions',
  'examine',
];

export interface Wanted {
  /** Undefined until the Services and the Node have been read. */
  readonly mode: NodeMode | undefined;
  readonly nat: NatMode;
  /** Those that have a Service. */
  readonly families: readonly Family[];
  readonly takeOver: boolean;
}

export interface Observed {
  /** The mode that this agent last entered. */
  readonly mode: NodeMode | undefined;
  /** An earlier agent filled the Service tables, so they can serve before the first sync. */
  readonly isAdopted: boolean;
  readonly hasHooks: boolean;
  readonly hasStandInRoutes: boolean;
  /** The note by which the next agent would take the pins for a datapath that serves. */
  readonly hasServingNote: boolean;
  /** The hooks serve new connections, and follow the devices. */
  readonly isAttached: boolean;
  /** The maps that describe the node, and any hooks, have seen the last change of its devices. */
  readonly isDescribed: boolean;
  readonly handBack: HandBackState;
  readonly nat: NatMode;
  readonly table: NatTableState;
  readonly keeper: 'absent' | 'present' | 'holding';
  /** Undefined while it is being looked for. */
  readonly kubeProxy: KubeProxy | undefined;
  /** No take-over by this agent has found the node clear. */
  readonly mayHaveLeftovers: boolean;
  readonly needsAcceptRules: boolean;
  readonly mayHaveAcceptRules: boolean;
  readonly isTuned: boolean;
  readonly isReady: boolean;
  /** Undefined until the agent has opened its ports. */
  readonly ports: PortClaim | undefined;
  readonly running: ReadonlySet<string>;
  /** The steps that have failed, and whose time for another try has not come. */
  readonly backingOff: ReadonlySet<string>;
}

/** A step, and whether to take it. */
type Row = readonly [NodeStep, boolean];

/** The most urgent step comes first. Those that are always planned run at their own pace. */
export function planNode(wanted: Wanted, observed: Observed): NodeStep[] {
  // Until then the agent keeps the ports that it opened for the likeliest mode.
  const isModeKnown = wanted.mode !== undefined || observed.isAdopted;
  const rows: Row[] = [
    ...modeRows(wanted, observed),
    [
      'claim-ports',
      isModeKnown && ![undefined, portClaim(wanted, observed)].includes(observed.ports),
    ],
    ['renew-failover', true],
  ];
  return rows.flatMap(([step, isDue]) => (isDue ? step : []));
}

/** The mode to work towards; undefined while that cannot be told. No node is left with no proxy. */
export function targetMode(wanted: Wanted, observed: Observed): NodeMode | undefined {
  const { mode, hasHooks, isAdopted, kubeProxy } = observed;
  if (wanted.mode === undefined) return isAdopted ? 'active' : undefined;
  if (wanted.mode === 'active') return 'active';
  const serves = hasHooks || (mode === undefined ? isAdopted : mode === 'active');
  if (!kubeProxy) return serves ? 'active' : mode;
  const isNeeded =
    serves || (mode === undefined && wanted.mode === 'off')
      ? whyNotServing(kubeProxy, wanted.families) !== undefined
      : isGone(kubeProxy) && !kubeProxy.hasRules;
  return isNeeded ? 'active' : wanted.mode;
}

export function portClaim(wanted: Wanted, observed: Observed): PortClaim {
  const { mode, isAdopted, kubeProxy } = observed;
  if ((mode ?? (isAdopted ? 'active' : wanted.mode)) !== 'active') return 'own';
  // A kube-proxy that is built into another program shows itself only by taking its port.
  const isLeaving = (wanted.mode ?? 'active') !== 'active';
  return kubeProxy?.hasRules && (isLeaving || kubeProxy.runs === 'unknown') ? 'health' : 'all';
}

function modeRows(wanted: Wanted, observed: Observed): Row[] {
  const { handBack, kubeProxy, backingOff } = observed;
  // Half-exported connections are sound neither way, so even a hand-back that is called off is finished.
  const canFinish = !kubeProxy || kubeProxy.families.length > 0;
  if (handBack === 'unfinished' && canFinish && !backingOff.has('hand-back'))
    return [['hand-back', kubeProxy !== undefined && isIdle(observed)]];

  const target = targetMode(wanted, observed);
  if (target === undefined) return [];
  return target === 'active' ? serve(wanted, observed) : standBy(target, wanted, observed);
}

function serve(wanted: Wanted, observed: Observed): Row[] {
  const { mode, hasHooks, isAttached, isDescribed, nat, table, keeper, kubeProxy } = observed;
  const { running, backingOff } = observed;
  if (running.has('remove-table') || running.has('remove-accept-rules')) return [];
  const needsTable = wanted.nat === 'netfilter';
  // A node leaves BPF NAT only once the table can apply the tags.
  const canTranslate = !needsTable || table === 'current';
  const isTried = (step: NodeStep, isDone: boolean): boolean => isDone || backingOff.has(step);
  const isSetUp =
    isAttached &&
    isTried('start-keeper', keeper === 'holding') &&
    isTried('write-table', canTranslate);
  // The hooks come first, or the table's fallback would serve with no algorithm and no metrics.
  const cannotAttach = !isAttached && backingOff.has('attach');
  const isServing = mode === 'active' && isAttached;
  const isAlone = kubeProxy !== undefined && isGone(kubeProxy);
  const mayTakeOver = wanted.takeOver && wanted.mode === 'active' && observed.isReady && isAlone;
  const mayWriteRules = !running.has('take-over') && !running.has('write-accept-rules');

  return [
    ['describe', cannotAttach && !hasHooks && !isDescribed && !canTranslate],
    ['tune-kernel', !observed.isTuned],
    ['start-keeper', keeper !== 'holding'],
    ['write-table', !canTranslate && (isAttached || (cannotAttach && isDescribed))],
    ['switch-nat', nat !== wanted.nat && (canTranslate || !hasHooks)],
    ['attach', !isAttached || !isDescribed],
    ['enter-mode', wanted.mode !== undefined && mode !== 'active' && isSetUp],
    // Its chains stay, since conntrack translates open connections only while a NAT chain exists.
    [
      'empty-table',
      !needsTable && nat === 'bpf' && isDescribed && (table === 'current' || table === 'outdated'),
    ],
    ['renew-fast-path', isAttached],
    ['write-accept-rules', wanted.mode !== undefined && observed.needsAcceptRules && mayWriteRules],
    [
      'take-over',
      isServing &&
        mayTakeOver &&
        mayWriteRules &&
        (observed.mayHaveLeftovers || kubeProxy.hasRules),
    ],
    ['probe', isServing],
    ['verify', isAttached],
    ['check-tags', needsTable && table === 'current'],
    ['end-sessions', needsTable && table === 'current'],
    ['grow-flow-table', isAttached],
  ];
}

function standBy(target: NodeMode, wanted: Wanted, observed: Observed): Row[] {
  const { mode, hasHooks, isDescribed, table, keeper, kubeProxy, mayHaveAcceptRules } = observed;
  if (!isIdle(observed)) return [];
  if (hasHooks) return [[observed.handBack === 'finished' ? 'detach' : 'hand-back', true]];

  // Only kube-proxy's own NAT chains can take that table's place.
  const dropsKeepNat =
    kubeProxy?.hasKeepNat === true && whyNotServing(kubeProxy, wanted.families) === undefined;
  const removals: Row[] = [
    ['detach', observed.hasStandInRoutes || observed.hasServingNote],
    ['remove-table', table !== 'absent'],
    ['stop-keeper', table === 'absent' && keeper !== 'absent'],
    ['remove-keep-nat', dropsKeepNat],
    ['remove-accept-rules', mayHaveAcceptRules],
  ];
  const isClear = isDescribed && kubeProxy !== undefined && removals.every(([, isDue]) => !isDue);
  return [
    ['describe', !isDescribed],
    ...removals,
    ['enter-mode', mode !== target && isClear],
    ['examine', mode === 'shadow'],
  ];
}

/** Whether nothing in the background is writing to the node, or sending through it. */
function isIdle({ running }: Observed): boolean {
  return BACKGROUND_STEPS.every((step) => step === 'examine' || !running.has(step));
}
