// The one owner of the node's state. It observes, has plan.ts choose the steps, and loop.ts take them.
import { EventEmitter, once } from 'node:events';
import type { Registry } from 'prom-client';
import type { AgentConfig, ListenAddress, NodeMode } from '../config/agent-config.ts';
import type { Devices } from '../datapath/attach/follower.ts';
import { FastPath } from '../datapath/fastpath/fast-path.ts';
import type { Datapath } from '../datapath/loader/datapath.ts';
import { areUplinksHooked } from '../datapath/observe/uplinks.ts';
import type { Health } from '../health/health.ts';
import type { PortClaim } from '../health/ports.ts';
import type { Keeper } from '../keeper/keeper.ts';
import type { Source } from '../kube/source.ts';
import type { ClusterStore } from '../kube/store.ts';
import type { NetfilterNat } from '../sync/writers/netfilter-nat.ts';
import { BPF_NAT_HIDES } from './hidden.ts';
import { HoldFinder } from './holds/finder.ts';
import { type Activity, type Job, Loop } from './loop.ts';
import { whyNotServing } from './observe/kube-proxy-verdict.ts';
import { type NodePart, Observer, type Read, READS } from './observe/observer.ts';
import type { Reading } from './observe/reading.ts';
import {
  BACKGROUND_STEPS,
  type NodeStep,
  type Observed,
  planNode,
  portClaim,
  targetMode,
} from './plan.ts';
import { Probe } from './probe/probe.ts';
import { FAILURES, type NatStatus, NodeReport, type RolloutStatus } from './report.ts';
import { AcceptRules } from './steps/accept-rules.ts';
import { renewFailover } from './steps/failover.ts';
import { type KernelStep, kernelSteps, type StepParts } from './steps/steps.ts';
import { WantedState } from './wanted.ts';

const FAILOVER_PERIOD_MS = 1000;
const EXAMINE_PERIOD_MS = 300_000;
/** So that a kube-proxy that is only restarting does not make the agent unready. */
const ABSENCE_TOLERATED_MS = 10_000;
const IDLE: Activity = { running: new Set(), backingOff: new Set() };

export interface NodeOptions {
  readonly config: AgentConfig;
  readonly registry: Registry;
  readonly store: ClusterStore;
  readonly source: Pick<Source, 'report'>;
  readonly devices: Reading<Devices>;
  readonly datapath: Datapath;
  readonly keeper: Keeper;
  readonly netfilter: NetfilterNat;
  readonly health: Pick<Health, 'listen' | 'claimPorts' | 'holdsPort' | 'problems'>;
  readonly shadow: {
    start(hasServed: boolean): Promise<void>;
    stop(): void;
    examine(): Promise<void>;
  };
  /** A TCP listener that exists for exactly as long as this process. */
  readonly ownListener: ListenAddress | undefined;
  /** Whether the Service tables are known to match the cluster. */
  readonly isUpToDate: () => boolean;
}

export class NodeReconciler extends EventEmitter<{ mode: [] }> {
  readonly #options: NodeOptions;
  readonly #parts: StepParts;
  readonly #wanted: WantedState;
  readonly #loop: Loop<NodeStep | Read>;
  readonly #report: NodeReport;
  #mode: NodeMode | undefined;
  #target: NodeMode | undefined;
  #ports: PortClaim | undefined;
  #reason = '';
  #unserved: { readonly since: number; readonly why: string } | undefined;

  constructor(options: NodeOptions) {
    super();
    const { config, registry, store, source, devices, datapath, netfilter, health } =
      (this.#options = options);
    const wake = (): void => void this.#loop.wake();
    const observer = new Observer({
      ...config,
      devices,
      holdsPort: (port) => health.holdsPort(port),
      ownPortId: netfilter.portId,
    });
    this.#parts = {
      ...options,
      observer,
      fastPath: new FastPath({ mode: config.shortCut, registry, datapath }),
      holds: new HoldFinder(config.shortCutDespite),
      acceptRules: new AcceptRules(config, store, wake),
      probe: new Probe(datapath, config.cgroupRoot),
      done: { tuning: false, takeOver: false },
    };
    this.#wanted = new WantedState(config, store, datapath.chosenNat);
    this.#report = new NodeReport(this, source, registry);
    this.#loop = new Loop({
      queue: datapath.queue,
      jobs: { ...observer.jobs, ...kernelSteps(this.#parts), ...this.#agentSteps() },
      background: [...READS, ...BACKGROUND_STEPS],
      plan: (activity) => this.#plan(activity),
      failed: (job, error) => this.#report.failed(job, error),
      passed: () => this.#review(),
    });
    observer.on('changed', (part) => this.#changed(part));
    observer.on('read', (read) => this.#read(read));
    netfilter.on('outdated', wake);
    options.keeper.on('lost', wake);
  }

  /** Takes up an adopted datapath, and opens the agent's ports. It does not wait for the API server. */
  async start(): Promise<void> {
    await this.#loop.wake();
    const wanted = { ...this.#wanted.current(), mode: this.rolloutStatus().wanted };
    const claim = portClaim(wanted, this.#observe(IDLE));
    await this.#options.health.listen(claim);
    this.#ports = claim;
  }

  /** Call it once the Service tables are filled, and whenever the Node changes after that. */
  followNodeObject(): void {
    const { store, datapath } = this.#options;
    // If the Node is deleted, what it last said still holds.
    if (store.node) datapath.setNode(store.node);
    if (this.#wanted.update(this.#mode ?? (datapath.adopted ? 'active' : undefined))) {
      // A hand-back must not rest on a look from before it was asked for.
      this.#parts.observer.kubeProxy.outdate();
      this.#loop.hasten('read-kube-proxy');
    }
    void this.#loop.wake();
  }

  /** Resolves with the first mode that is in force. */
  async firstMode(): Promise<NodeMode> {
    while (this.#mode === undefined) await once(this, 'mode');
    return this.#mode;
  }

  /** Until the first mode is in force, it gives the likeliest. */
  rolloutStatus(): RolloutStatus {
    const { config, datapath } = this.#options;
    const wanted = this.#wanted.mode ?? (datapath.adopted ? 'active' : config.defaultMode);
    const mode = this.#mode ?? (datapath.adopted ? 'active' : wanted);
    const [failure] = this.#target === mode ? [] : this.#failures('fault');
    const reason = failure && `cannot change to ${wanted} mode: ${failure}`;
    const kubeProxy = this.#parts.observer.kubeProxy.latest?.runs ?? 'unknown';
    return { mode, wanted, reason: reason ?? this.#reason, kubeProxy };
  }

  natStatus(): NatStatus {
    const { config, datapath } = this.#options;
    return {
      mode: datapath.natMode,
      setting: config.nat,
      reasons: [...this.#parts.observer.affectedByBpfNat],
    };
  }

  /** What may keep the node's Services from being served, by Holdfast or by kube-proxy. */
  faults(): string[] {
    const { datapath } = this.#options;
    const { mode } = this.rolloutStatus();
    const faults = this.#failures('fault');
    if ((this.#target ?? mode) === 'active') {
      faults.push(...datapath.faults());
      if (datapath.natMode !== datapath.chosenNat) faults.push('the NAT mode is being changed');
      const { fault } = this.#parts.probe;
      return faults.length === 0 && fault !== undefined ? [fault] : faults;
    }
    if (this.#mode === undefined) faults.push('the mode has not been chosen yet');
    const unserved = this.#unserved;
    if (unserved && performance.now() - unserved.since > ABSENCE_TOLERATED_MS)
      faults.push(`Holdfast is in ${mode} mode and translates nothing, but ${unserved.why}`);
    return faults;
  }

  warnings(): string[] {
    const { mode, reasons } = this.natStatus();
    const { runs, evidence } = this.#parts.observer.kubeProxy.latest ?? {};
    return [
      ...this.#failures('warning'),
      ...(mode === 'bpf' ? reasons.map((reason) => `${reason}: ${BPF_NAT_HIDES}`) : []),
      ...(runs === 'unknown'
        ? [`kube-proxy may be running (${evidence ?? ''}), so its rules stay`]
        : []),
    ];
  }

  /** Whether what a balancer sends here is served. During a hand-back, kube-proxy serves it. */
  async takesOutsideTraffic(): Promise<boolean> {
    const { datapath } = this.#options;
    if (this.#mode === 'active' && this.#target !== 'active') return true;
    if (datapath.natMode === 'bpf') return areUplinksHooked(datapath);
    // The table's fallback serves a device that has no hook.
    const isTableWritten =
      (this.#mode === 'active' || datapath.adopted) &&
      this.#loop.failures().every(([job]) => job !== 'write-table');
    return datapath.status().attached && isTableWritten;
  }

  #plan(activity: Activity): (NodeStep | Read)[] {
    const [wanted, observed] = [this.#wanted.current(), this.#observe(activity)];
    this.#target = targetMode(wanted, observed);
    const needsTc = observed.isAttached && this.#options.config.shortCut !== 'off';
    return [...planNode(wanted, observed), ...this.#parts.observer.reads(needsTc)];
  }

  #observe(activity: Activity): Observed {
    const { config, datapath, keeper, netfilter, health } = this.#options;
    const { observer, acceptRules, done } = this.#parts;
    const [kubeProxy, rules] = [observer.kubeProxy.current, observer.rules.current];
    // kube-proxy's nftables mode opens no firewall.
    const opensFirewall = config.mode !== 'nftables' && kubeProxy?.usesNftables === false;
    return {
      ...activity,
      ...datapath.state(),
      mode: this.#mode,
      hasStandInRoutes: (observer.devices.current?.standInRoutes.length ?? 0) > 0,
      table: netfilter.state,
      keeper: keeper.isHolding ? 'holding' : keeper.isPresent ? 'present' : 'absent',
      kubeProxy,
      mayHaveLeftovers: !done.takeOver,
      needsAcceptRules: opensFirewall && acceptRules.callsFor(rules ?? []).length > 0,
      mayHaveAcceptRules: acceptRules.mayExist,
      isTuned: done.tuning,
      isReady: (!done.takeOver || kubeProxy?.hasRules === true) && health.problems().length === 0,
      ports: this.#ports,
    };
  }

  #agentSteps(): Record<Exclude<NodeStep, KernelStep>, Job> {
    const { config, datapath, health, shadow, ownListener, isUpToDate } = this.#options;
    return {
      'enter-mode': { run: () => this.#enterMode() },
      examine: { run: () => shadow.examine(), restMs: () => EXAMINE_PERIOD_MS },
      'claim-ports': {
        run: async () => {
          this.#ports = portClaim(this.#wanted.current(), this.#observe(IDLE));
          await health.claimPorts(this.#ports);
        },
      },
      'renew-failover': {
        run: () =>
          renewFailover(datapath.tables.failover, {
            config,
            agent: ownListener,
            isUpToDate: isUpToDate(),
            kubeProxyServes: this.#whyKubeProxyIsNotServing() === undefined,
            holdsPort: (port) => health.holdsPort(port),
          }),
        restMs: () => FAILOVER_PERIOD_MS,
      },
    };
  }

  async #enterMode(): Promise<void> {
    const [mode, { shadow }] = [this.#target, this.#options];
    if (mode === undefined) return;
    shadow.stop();
    if (mode === 'shadow') await shadow.start(this.#mode === 'active');
    if (this.#mode !== undefined || mode !== 'active') this.#report.entered(mode);
    this.#mode = mode;
    this.#loop.hasten('examine');
    this.#loop.hasten('probe');
    this.emit('mode');
  }

  /** The fast path must stop at once, and not when the queue is free. */
  #changed(part: NodePart): void {
    const { config, fastPath, datapath } = this.#parts;
    const isOverruled = part === 'rules' && config.shortCutDespite.includes('rules');
    const keepsPlan = part === 'routing' || part === 'verdicts' || isOverruled;
    if (part === 'plain-rules') fastPath.pauseShortFlows();
    else if (keepsPlan) fastPath.endLeases();
    else fastPath.pause();
    if (part === 'routing' || part === 'verdicts') return;
    if (part === 'tc' && datapath.usesClsact) this.#loop.hasten('verify');
    this.#loop.hasten('renew-fast-path');
  }

  #read(read: Read): void {
    if (read === 'read-rules') this.#options.netfilter.yieldAt(this.#parts.observer.ownNat);
    if (read !== 'read-kube-proxy') this.#loop.hasten('renew-fast-path');
  }

  /** After each pass: says what has changed. */
  #review(): void {
    const { config, datapath } = this.#options;
    const [wanted, kubeProxy] = [this.#wanted.mode, this.#parts.observer.kubeProxy.current];
    if (wanted === undefined || !kubeProxy) return;
    const why = wanted === 'active' ? undefined : this.#whyKubeProxyIsNotServing();
    const isHeld = this.#target === 'active' && why !== undefined;
    this.#reason = isHeld ? `still serving, because ${why}` : (this.#wanted.labelProblem ?? '');
    const since = this.#unserved?.since ?? performance.now();
    this.#unserved = why === undefined || isHeld ? undefined : { since, why };

    this.#report.modeNotReached(wanted, this.#reason);
    if (this.#mode !== undefined && datapath.natMode === datapath.chosenNat) this.#report.natMode();
    const isBeside = config.takeOver && wanted === 'active' && kubeProxy.runs === 'yes';
    if (!isBeside || this.#options.health.problems().length === 0)
      this.#report.besideKubeProxy(isBeside ? kubeProxy.evidence : undefined);
  }

  #whyKubeProxyIsNotServing(): string | undefined {
    const kubeProxy = this.#parts.observer.kubeProxy.latest;
    if (!kubeProxy) return 'kube-proxy has not been looked for yet';
    return whyNotServing(kubeProxy, this.#wanted.current().families);
  }

  #failures(severity: 'fault' | 'warning'): string[] {
    const texts = this.#loop
      .failures()
      .filter(([job]) => FAILURES[job][0] === severity)
      .map(([job, message]) => `cannot ${FAILURES[job][1]}: ${message}`);
    return [...new Set(texts)];
  }
}
