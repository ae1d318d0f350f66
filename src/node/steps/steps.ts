// What each of the planner's steps does, and how often the standing ones run.
import type { AgentConfig } from '../../config/agent-config.ts';
import { tuneKernel } from '../../config/kernel-tuning.ts';
import type { FastPath } from '../../datapath/fastpath/fast-path.ts';
import type { Datapath } from '../../datapath/loader/datapath.ts';
import { kernelFeatures } from '../../datapath/loader/kernel-features.ts';
import type { Keeper } from '../../keeper/keeper.ts';
import type { Source } from '../../kube/source.ts';
import { log } from '../../log.ts';
import type { NetfilterNat } from '../../sync/writers/netfilter-nat.ts';
import type { Job } from '../loop.ts';
import type { HoldFinder } from '../holds/finder.ts';
import { isGone } from '../observe/kube-proxy-verdict.ts';
import { readConntrackSysctl } from '../observe/listeners.ts';
import type { Observer } from '../observe/observer.ts';
import { readForeignPrograms } from '../observe/tc.ts';
import type { NodeStep } from '../plan.ts';
import type { Probe } from '../probe/probe.ts';
import type { AcceptRules } from './accept-rules.ts';
import { removeKeepNatTables } from './take-over/keep-nat.ts';

const PERIOD_MS = { fastPath: 400, flowTable: 1000, sessions: 1000, takeOver: 5000, tags: 30_000 };
const LONGEST_VERIFY_PERIOD_MS = 5000;
const FLOW_GROWTH_RETRY_MS = 60_000;
/** For the connections that conntrack will not take, which are cut after it. */
const DRAIN_TIMEOUT_MS = 5000;

export interface StepParts {
  readonly config: AgentConfig;
  readonly source: Pick<Source, 'report'>;
  readonly observer: Observer;
  readonly datapath: Datapath;
  readonly keeper: Keeper;
  readonly netfilter: NetfilterNat;
  readonly fastPath: FastPath;
  readonly holds: HoldFinder;
  readonly acceptRules: AcceptRules;
  readonly probe: Probe;
  /** What the steps have done, where the node does not show it. */
  readonly done: { tuning: boolean; takeOver: boolean };
}

/** The others change the agent, and not the node. */
export type KernelStep = Exclude<
  NodeStep,
  'enter-mode' | 'examine' | 'claim-ports' | 'renew-failover'
>;

export function kernelSteps(parts: StepParts): Record<KernelStep, Job> {
  const { config, source, observer, datapath, netfilter, fastPath, acceptRules, probe, done } =
    parts;
  const attach = async (verify: boolean): Promise<void> => {
    await datapath.attach(verify);
    fastPath.start();
    await netfilter.followNode();
  };
  let flowTableRestMs = PERIOD_MS.flowTable;
  let sessionsRestMs = PERIOD_MS.sessions;

  return {
    describe: {
      async run() {
        await datapath.describe();
        await netfilter.followNode();
      },
    },
    'tune-kernel': {
      run() {
        tuneKernel(config.kernelTuning);
        done.tuning = true;
      },
    },
    'start-keeper': { run: () => parts.keeper.ensure() },
    'write-table': { run: () => netfilter.write() },
    'switch-nat': { run: () => datapath.switchNat() },
    attach: { run: () => attach(false) },
    'empty-table': { run: () => netfilter.empty() },
    'write-accept-rules': {
      async run() {
        try {
          await acceptRules.write(observer.rules.current ?? []);
        } finally {
          observer.rules.outdate();
        }
      },
    },
    'take-over': {
      async run() {
        const { takeOver } = await import('./take-over/take-over.ts');
        done.takeOver = await takeOver(config, source, async () =>
          isGone(await observer.kubeProxy.refresh()),
        );
        observer.kubeProxy.outdate();
        observer.rules.outdate();
      },
      restMs: () => PERIOD_MS.takeOver,
    },

    verify: {
      run: () => attach(true),
      restMs: () => Math.min(config.syncPeriodMs, LONGEST_VERIFY_PERIOD_MS),
    },
    'check-tags': { run: () => netfilter.checkTags(), restMs: () => PERIOD_MS.tags },
    'end-sessions': {
      async run() {
        sessionsRestMs = Math.min(await netfilter.endIdleSessions(), PERIOD_MS.sessions);
      },
      restMs: () => sessionsRestMs,
    },
    probe: { run: () => probe.run(), restMs: () => probe.restMs },
    'renew-fast-path': { run: () => renewFastPath(parts), restMs: () => PERIOD_MS.fastPath },
    'grow-flow-table': {
      async run() {
        // Each attempt loads the programs, which is too dear for the usual backoff.
        flowTableRestMs = (await datapath.growFlowTable())
          ? PERIOD_MS.flowTable
          : FLOW_GROWTH_RETRY_MS;
      },
      restMs: () => flowTableRestMs,
    },

    'hand-back': { run: () => handBackToKubeProxy(parts) },
    detach: { run: () => datapath.detach() },
    'remove-table': { run: () => netfilter.remove() },
    'stop-keeper': { run: () => parts.keeper.dismiss() },
    'remove-accept-rules': { run: () => acceptRules.remove() },
    'remove-keep-nat': {
      async run() {
        await removeKeepNatTables();
        await observer.kubeProxy.refresh();
      },
    },
  };
}

async function renewFastPath(parts: StepParts): Promise<void> {
  const { config, observer, datapath, fastPath, holds } = parts;
  const [devices, tc, ipsec] = [
    observer.devices.current,
    observer.tc.current,
    observer.ipsec.current,
  ];
  const rules = observer.rulesForHolds;
  const isOverruled = config.shortCutDespite.includes('rules');
  const tables = isOverruled ? (rules.latest ?? []) : rules.current;
  if (config.shortCut === 'off' || !devices || !tc || !ipsec || !tables) return;
  const { network } = devices;
  const node = { network, tc, hooks: datapath.status().hooks };
  await fastPath.renew(async () => ({
    ...node,
    hasIpsecPolicy: ipsec.length > 0,
    holds: await holds.find({ ...node, tables, hooksWithBpf: fastPath.hooksWithBpf() }),
    areHoldsExact: () => isOverruled || observer.rules.current === tables,
    sysctl: readConntrackSysctl,
    foreignPrograms: await readForeignPrograms(
      kernelFeatures().tcx ? network.interfaces.map(({ index }) => index) : [],
      new Set([...datapath.loaded.programs.values()].map(({ info }) => info.id)),
    ),
  }));
}

async function handBackToKubeProxy(parts: StepParts): Promise<void> {
  const { observer, datapath, fastPath, probe } = parts;
  const families = observer.kubeProxy.latest?.families ?? [];
  const { handBack } = await import('./hand-back/hand-back.ts');
  fastPath.stop();
  probe.reset();
  await datapath.handBack(async (folder) => {
    const counts = await handBack(folder, datapath.tables, {
      families,
      drainTimeoutMs: DRAIN_TIMEOUT_MS,
      onProgress: (message) => log.info(message),
    });
    log.info(counts, 'Handed the node back to kube-proxy');
  });
}
