import { EventEmitter } from 'node:events';
import { rmSync } from 'node:fs';
import { totalmem } from 'node:os';
import { isDeepStrictEqual } from 'node:util';
import type { Registry } from 'prom-client';
import type { AgentConfig, NatMode } from '../../config/agent-config.ts';
import { log } from '../../log.ts';
import { Findings } from '../attach/findings.ts';
import { Follower, pinnedNatMode } from '../attach/follower.ts';
import type { Hook, HookOptions } from '../attach/hooks.ts';
import type { NodeFacts } from '../attach/node-entries.ts';
import { removeStandInRoutes } from '../attach/stand-in.ts';
import { addon, builtFile, type Stop } from '../bpf/addon.ts';
import type { BpfMap } from '../bpf/map.ts';
import { BpfObject } from '../bpf/object.ts';
import { FastPath } from '../fastpath/fast-path.ts';
import { type Tables, tablesOf } from '../maps/table.ts';
import { watchFilters } from '../netlink/clsact.ts';
import { watchInterfaces } from '../netlink/interfaces.ts';
import { watchRoutes } from '../netlink/routes.ts';
import { Attachments } from '../attach/attachments.ts';
import { type FlowBounds, flowBoundsOf, isCrowded, within } from './flow-growth.ts';
import { isPinned, pinGeneration } from './generation.ts';
import { Installation } from './installation.ts';
import { exists, PinFolder, readNote, writeNote } from '../bpf/pins.ts';
import { CACHE_SIZES, type CacheName } from './map-sizes.ts';
import * as preflight from './preflight.ts';
import { Reporter } from './reporter.ts';
import { SERVICE_TABLES, type TableSizes } from './upgrade-plan.ts';
import { SerialQueue } from './serial-queue.ts';

const HEARTBEAT_MS = 200;
const MAX_VERIFY_PERIOD_MS = 5000;
const FLOW_CHECK_MS = 1000;
const FLOW_GROWTH_RETRY_MS = 60_000;

export interface DatapathStatus {
  readonly attached: boolean;
  readonly layout: number;
  readonly build: string;
  readonly maxFlows: number;
  readonly hooks: readonly Hook[];
  readonly faults: readonly string[];
  readonly warnings: readonly string[];
}

interface DatapathEvents {
  /** The maps that describe the node have been brought up to date. */
  followed: [];
}

/** The agent's hold on the kernel's side of Holdfast. Letting go of it removes nothing. */
export class Datapath extends EventEmitter<DatapathEvents> {
  readonly tables: Tables = tablesOf((name) => this.maps.get(name));
  readonly #folder: PinFolder;
  readonly #installation: Installation;
  readonly #attachments: Attachments;
  readonly #newFollower: () => Follower;
  readonly #fastPath: FastPath;
  readonly #reporter: Reporter;
  readonly #verifyPeriodMs: number;
  readonly #usesClsact: boolean;
  readonly #flowBounds: FlowBounds;
  readonly #queue = new SerialQueue();
  readonly #stops: Stop[] = [];
  #follower: Follower;
  #stopHeartbeat: Stop | undefined;
  #facts: NodeFacts;
  #natMode: NatMode | undefined;
  #adopted = false;
  #attached = false;
  #mayGrowFlowsAt = 0;

  private constructor(
    config: AgentConfig,
    registry: Registry,
    hooks: HookOptions,
    folder: PinFolder,
  ) {
    super();
    const object = new BpfObject(builtFile('holdfast.bpf.o'));
    this.#folder = folder;
    this.#flowBounds = flowBoundsOf(config, totalmem(), process.constrainedMemory() || Infinity);
    this.#installation = new Installation(folder, object, this.#flowBounds, () =>
      this.#swapLinks(),
    );
    this.#attachments = new Attachments(folder);
    this.#newFollower = () => new Follower(config, hooks, this.tables, this.#attachments);
    this.#follower = this.#newFollower();
    this.#usesClsact = hooks.tc === 'clsact';
    this.#fastPath = new FastPath({
      mode: config.shortCut,
      registry,
      tables: this.tables,
      loaded: () => this.#installation.current,
      hooks: () => this.#attachments.hooks,
    });
    this.#reporter = new Reporter(registry);
    this.#verifyPeriodMs = Math.min(config.syncPeriodMs, MAX_VERIFY_PERIOD_MS);
    const stored = readNote(folder.serving) as NodeFacts | undefined;
    this.#facts = stored ?? { primaryIPs: [], podCIDRs: [] };
  }

  /** Adopts what is pinned, upgrading it if need be, or else loads a datapath with empty tables. */
  static async open(config: AgentConfig, registry: Registry): Promise<Datapath> {
    preflight.requireKernel();
    preflight.requirePrivileges();
    preflight.requireBpffs(config.bpfRoot);
    const cgroup = preflight.findCgroup(config.cgroupRoot);
    const hasTcx = preflight.hasTcx() && !process.env.HOLDFAST_FORCE_CLSACT;
    const hooks = { tc: hasTcx ? 'tcx' : 'clsact', xdp: config.xdp, cgroup } as const;

    const folder = new PinFolder(config.bpfRoot);
    folder.lock();
    let datapath: Datapath | undefined;
    try {
      datapath = new Datapath(config, registry, hooks, folder);
      await datapath.#installation.bringUpToDate();
      datapath.#adopted = exists(folder.serving);
      if (datapath.#adopted) await datapath.attach();
      return datapath;
    } catch (error) {
      await datapath?.close();
      folder.unlock();
      throw error;
    }
  }

  /** An earlier agent had filled the tables. They went on serving, and `attach` has been done. */
  get adopted(): boolean {
    return this.#adopted;
  }

  /** Every pinned map by name, as it is just now. */
  get maps(): ReadonlyMap<string, BpfMap> {
    return this.#installation.current.maps;
  }

  /** Grows tables to hold this many entries. Write to none of those until it is done. */
  async reserve(needed: TableSizes): Promise<void> {
    const sizes: TableSizes = {};
    for (const name of SERVICE_TABLES) {
      const entries = needed[name] ?? 0;
      if (entries <= this.tables[name].capacity) continue;
      // Growing means loading the programs again, so leave room.
      sizes[name] = 2 ** Math.ceil(Math.log2(entries * 1.5));
    }
    const { tags, traffic } = this.tables;
    // A switch to netfilter NAT tags every backend, and cannot wait for the programs to load.
    if (sizes.backends && sizes.backends > (sizes.tags ?? tags.capacity))
      sizes.tags = sizes.backends;
    if (traffic.capacity < CACHE_SIZES.traffic && (needed.backends ?? 0) > traffic.capacity / 2) {
      sizes.traffic = CACHE_SIZES.traffic;
      sizes.backend_health = CACHE_SIZES.backend_health;
    }
    if (Object.keys(sizes).length > 0) await this.#queue.run(() => this.#installation.grow(sizes));
  }

  /** Gives these maps their full size. Call it before a Service starts to use them. */
  enlarge(caches: readonly CacheName[]): Promise<void> {
    const sizes = Object.fromEntries(caches.map((name) => [name, CACHE_SIZES[name]]));
    return this.#queue.run(() => this.#installation.grow(sizes));
  }

  async setNode({ primaryIPs, podCIDRs }: NodeFacts): Promise<void> {
    if (isDeepStrictEqual(this.#facts, { primaryIPs, podCIDRs })) return;
    this.#facts = { primaryIPs, podCIDRs };
    if (this.#attached) await this.#follow();
  }

  /** The mode in force, which follows a choice a moment later; or the one that `attach` would use. */
  get natMode(): NatMode {
    return (this.#attached ? pinnedNatMode(this.tables) : this.#chosenNatMode) ?? 'bpf';
  }

  get #chosenNatMode(): NatMode | undefined {
    return (this.#natMode ??= pinnedNatMode(this.tables));
  }

  /** New connections are translated this way from now on. Open ones stay as they are. */
  async setNatMode(mode: NatMode): Promise<void> {
    if (mode === this.#chosenNatMode && mode === this.natMode) return;
    this.#natMode = mode;
    if (this.#attached) await this.#follow();
  }

  /** Fills the maps that describe the node, for a reader that cannot wait for `attach`. */
  describeNode(): Promise<void> {
    return this.#queue.run(async () => {
      if (this.#attached) return;
      const pass = { facts: this.#facts, nat: this.#chosenNatMode, findings: new Findings() };
      await this.#follower.describe(pass);
    });
  }

  /** Call this once the Service tables are filled. From then on, devices are followed. */
  attach(): Promise<void> {
    return this.#queue.run(async () => {
      if (this.#attached) return;
      const timers = [
        setInterval(() => void this.verify(), this.#verifyPeriodMs),
        setInterval(() => void this.#growFlowTable(), FLOW_CHECK_MS),
      ];
      this.#stops.push(() => timers.forEach(clearInterval));
      this.#stops.push(watchInterfaces(() => void this.#follow()));
      this.#stops.push(watchRoutes(() => void this.#follow()));
      if (this.#usesClsact) this.#stops.push(watchFilters(() => void this.verify()));
      await this.#pass((findings) => this.#converge(findings, false));
      this.#attached = true;
      this.#fastPath.start();
    });
  }

  /** Undoes `attach`. Nothing writes the node's maps while `handBack` moves the flows elsewhere. */
  detach(handBack: () => Promise<void>): Promise<void> {
    return this.#queue.run(async () => {
      await this.#stopFollowing();
      if (!this.#attachments.isEmpty) await handBack();
      // If this is cut short, the next agent must not take the datapath for one that serves.
      rmSync(this.#folder.serving, { force: true });
      await this.#attachments.converge([], new Map(), false, new Findings());
      await removeStandInRoutes();
      // It would take what the hand-back has written for a change from outside.
      this.#follower = this.#newFollower();
    });
  }

  /** Checks and repairs all but the Service tables. It also runs by itself, every few seconds. */
  verify(): Promise<void> {
    return this.#queue.coalesce('verify', async () => {
      if (!this.#attached) return;
      await this.#pass(async (findings) => {
        const { current } = this.#installation;
        this.#folder.lock();
        if (!isPinned(this.#folder, current)) {
          pinGeneration(this.#folder, current);
          findings.repaired('pin', 'current');
        }
        await this.#converge(findings, true);
        await this.#installation.bringUpToDate();
      });
    });
  }

  /** Why some Service traffic may not be served. Empty when all is well. */
  faults(): string[] {
    return this.#attached
      ? [...this.#reporter.latest.faults]
      : ['the datapath is not attached yet'];
  }

  status(): DatapathStatus {
    const { layout, build, maxFlows } = this.#installation.current.manifest;
    const { hooks } = this.#attachments;
    const { warnings } = this.#reporter.latest;
    const attached = this.#attached;
    return { attached, layout, build, maxFlows, hooks, faults: this.faults(), warnings };
  }

  close(): Promise<void> {
    return this.#queue.run(async () => {
      await this.#stopFollowing();
      this.#stopHeartbeat?.();
      this.#attachments.close();
      this.#installation.close();
      this.#folder.unlock();
    });
  }

  async #stopFollowing(): Promise<void> {
    this.#attached = false;
    await this.#fastPath.stop();
    for (const stop of this.#stops.splice(0)) stop();
  }

  #follow(): Promise<void> {
    return this.#queue.coalesce('follow', async () => {
      if (this.#attached) await this.#pass((findings) => this.#converge(findings, false));
    });
  }

  #growFlowTable(): Promise<void> {
    return this.#queue.coalesce('flows', async () => {
      const size = this.#installation.current.manifest.maxFlows;
      const maxFlows = within(this.#flowBounds, 2 * size);
      if (!this.#attached || maxFlows === size || performance.now() < this.#mayGrowFlowsAt) return;
      try {
        if (!(await isCrowded(this.tables, size))) return;
        await this.#installation.resizeFlowTable(maxFlows);
        log.info({ maxFlows }, 'Enlarged the flow table');
      } catch (err) {
        log.warn({ err, maxFlows }, 'Could not enlarge the flow table');
        this.#mayGrowFlowsAt = performance.now() + FLOW_GROWTH_RETRY_MS;
      }
    });
  }

  /** Links never move to tables that have yet to be filled. */
  async #swapLinks(): Promise<void> {
    if (!this.#attached && !exists(this.#folder.serving)) return;
    const findings = new Findings();
    await this.#converge(findings, false);
    this.#reporter.report(findings);
  }

  async #converge(findings: Findings, verify: boolean): Promise<void> {
    const facts = this.#facts;
    this.#folder.lock();
    if (!isDeepStrictEqual(readNote(this.#folder.serving), facts)) {
      writeNote(this.#folder.serving, facts);
    }
    const { programs } = this.#installation.current;
    await this.#follower.converge({ facts, nat: this.#chosenNatMode, programs, verify, findings });
    this.#fastPath.check();
    this.emit('followed');
  }

  /** A pass that fails is a fault until one succeeds. */
  async #pass(work: (findings: Findings) => Promise<void>): Promise<void> {
    const findings = new Findings();
    try {
      await work(findings);
      // The socket hooks cover new pods until the beat says that their devices get hooked.
      this.#stopHeartbeat ??= addon.startHeartbeat(this.tables.heartbeat.map.fd, HEARTBEAT_MS);
    } catch (error) {
      findings.fault('cannot follow the node', error);
    }
    this.#reporter.report(findings);
  }
}
