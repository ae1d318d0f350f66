import { rmSync } from 'node:fs';
import { totalmem } from 'node:os';
import { isDeepStrictEqual } from 'node:util';
import { Counter, type Registry } from 'prom-client';
import type { AgentConfig, NatMode } from '../../config/agent-config.ts';
import { log } from '../../log.ts';
import { Attachments } from '../attach/attachments.ts';
import { Findings } from '../attach/findings.ts';
import { type Devices, Follower, pinnedNatMode } from '../attach/follower.ts';
import type { Hook, HookOptions } from '../attach/hooks.ts';
import type { NodeFacts } from '../attach/node-entries.ts';
import { removeStandInRoutes } from '../attach/stand-in.ts';
import { addon, builtFile, type Stop } from '../bpf/addon.ts';
import type { BpfMap } from '../bpf/map.ts';
import { BpfObject, type LoadedObject } from '../bpf/object.ts';
import { exists, PinFolder, readNote, writeNote } from '../bpf/pins.ts';
import { type Tables, tablesOf } from '../maps/table.ts';
import { type FlowBounds, flowBoundsOf, isCrowded, within } from './flow-growth.ts';
import { isPinned, pinGeneration } from './generation.ts';
import { Installation } from './installation.ts';
import { CACHE_SIZES, type CacheName } from './map-sizes.ts';
import * as preflight from './preflight.ts';
import { Reporter } from './reporter.ts';
import { SerialQueue } from './serial-queue.ts';
import { SERVICE_TABLES, type TableSizes } from './upgrade-plan.ts';

const HEARTBEAT_MS = 200;

/** After a `finished` one the hooks are still there, but pass everything untouched. */
export type HandBackState = 'none' | 'unfinished' | 'finished';

export interface DatapathOptions {
  readonly config: AgentConfig;
  readonly registry: Registry;
  /** Asked once, when the agent is known to have its privileges. */
  readonly nat: () => NatMode;
  /** It counts as outdated for as long as the maps and hooks may not match it. */
  readonly devices: { isOutdated: boolean; outdate(): void; refresh(): Promise<Devices> };
}

export interface DatapathState {
  readonly isAdopted: boolean;
  readonly hasHooks: boolean;
  readonly hasServingNote: boolean;
  readonly isAttached: boolean;
  readonly isDescribed: boolean;
  readonly handBack: HandBackState;
  readonly nat: NatMode;
}

export interface DatapathStatus {
  readonly attached: boolean;
  readonly layout: number;
  readonly build: string;
  readonly maxFlows: number;
  readonly hooks: readonly Hook[];
  readonly faults: readonly string[];
  readonly warnings: readonly string[];
}

/**
 * The agent's hold on the kernel's side of Holdfast. Letting go of it removes nothing. It starts no
 * work by itself: the node's loop calls its steps, each of which can be repeated, from `queue`.
 */
export class Datapath {
  readonly tables: Tables = tablesOf((name) => this.maps.get(name));
  /** The node's one queue. The Service writer joins it to grow a map. */
  readonly queue = new SerialQueue();
  readonly usesClsact: boolean;
  readonly chosenNat: NatMode;
  readonly #devices: DatapathOptions['devices'];
  readonly #folder: PinFolder;
  readonly #installation: Installation;
  readonly #attachments: Attachments;
  readonly #newFollower: () => Follower;
  readonly #reporter: Reporter;
  readonly #natSwitches: Counter;
  readonly #flowBounds: FlowBounds;
  #follower: Follower;
  #stopHeartbeat: Stop | undefined;
  #facts: NodeFacts;
  /** What the settings are written with. Hooks that were found keep their mode until `switchNat`. */
  #nat: NatMode | undefined;
  #handBack: HandBackState;
  #adopted = false;
  #attached = false;

  private constructor(options: DatapathOptions, hooks: HookOptions, folder: PinFolder) {
    const { config, registry } = options;
    const object = new BpfObject(builtFile('holdfast.bpf.o'));
    this.chosenNat = options.nat();
    this.usesClsact = hooks.tc === 'clsact';
    this.#devices = options.devices;
    this.#folder = folder;
    this.#flowBounds = flowBoundsOf(config, totalmem(), process.constrainedMemory() || Infinity);
    this.#installation = new Installation(folder, object, this.#flowBounds, () =>
      this.#swapLinks(),
    );
    this.#attachments = new Attachments(folder);
    this.#newFollower = () => new Follower(config, hooks, this.tables, this.#attachments);
    this.#follower = this.#newFollower();
    this.#reporter = new Reporter(registry);
    this.#natSwitches = new Counter({
      name: 'holdfast_nat_switches_total',
      help: 'Times that this agent has changed the NAT mode of a datapath that it found',
      registers: [registry],
    });
    this.#handBack = exists(folder.handingBack) ? 'unfinished' : 'none';
    const stored = readNote(folder.serving) as NodeFacts | undefined;
    this.#facts = stored ?? { primaryIPs: [], podCIDRs: [] };
  }

  /** Adopts what is pinned, upgrading it if need be, or else loads a datapath with empty tables. */
  static async open(options: DatapathOptions): Promise<Datapath> {
    const { config } = options;
    preflight.requireKernel();
    preflight.requirePrivileges();
    preflight.requireBpffs(config.bpfRoot);
    const cgroup = preflight.findCgroup(config.cgroupRoot);
    const hasTcx = preflight.hasTcx() && !process.env.HOLDFAST_FORCE_CLSACT;
    const hooks = { tc: hasTcx ? 'tcx' : 'clsact', xdp: config.xdp, cgroup } as const;

    const folder = new PinFolder(config.bpfRoot);
    folder.lock();
    const datapath = new Datapath(options, hooks, folder);
    // BPF NAT must hook a new tunnel at once. Under netfilter NAT the table's fallback serves it meanwhile.
    if (datapath.chosenNat === 'bpf')
      for (const feature of ['bpf-nat', 'raw-devices'] as const)
        datapath.#installation.need(feature);
    datapath.#noteRawDevices(await options.devices.refresh());
    options.devices.outdate();
    await datapath.#installation.bringUpToDate();
    datapath.#adopted = exists(folder.serving);
    return datapath;
  }

  /** An earlier agent had filled the tables, and they went on serving. */
  get adopted(): boolean {
    return this.#adopted;
  }

  get loaded(): LoadedObject {
    return this.#installation.current;
  }

  /** Every pinned map by name, as it is just now. */
  get maps(): ReadonlyMap<string, BpfMap> {
    return this.loaded.maps;
  }

  /** The mode in force, or the one that `attach` would use. */
  get natMode(): NatMode {
    return this.#attached ? pinnedNatMode(this.tables) : this.#natToWrite();
  }

  state(): DatapathState {
    return {
      isAdopted: this.#adopted,
      hasHooks: !this.#attachments.isEmpty,
      hasServingNote: this.#attached || exists(this.#folder.serving),
      isAttached: this.#attached,
      isDescribed: !this.#devices.isOutdated,
      handBack: this.#handBack,
      nat: this.#natToWrite(),
    };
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

  /** Grows tables to hold this many entries. Write to none of those until it is done. */
  async reserve(needed: TableSizes): Promise<void> {
    const sizes: TableSizes = {};
    for (const name of SERVICE_TABLES) {
      const entries = needed[name] ?? 0;
      if (entries <= this.tables[name].capacity) continue;
      // Growing means loading the programs again, so leave room.
      sizes[name] = 2 ** Math.ceil(Math.log2(entries * 1.5));
    }
    const { traffic } = this.tables;
    if (traffic.capacity < CACHE_SIZES.traffic && (needed.backends ?? 0) > traffic.capacity / 2) {
      sizes.traffic = CACHE_SIZES.traffic;
      sizes.backend_health = CACHE_SIZES.backend_health;
    }
    if (Object.keys(sizes).length > 0) await this.queue.run(() => this.#installation.grow(sizes));
  }

  /** Gives these maps their full size. Call it before a Service starts to use them. */
  enlarge(caches: readonly CacheName[]): Promise<void> {
    const sizes = Object.fromEntries(caches.map((name) => [name, CACHE_SIZES[name]]));
    return this.queue.run(() => this.#installation.grow(sizes));
  }

  setNode({ primaryIPs, podCIDRs }: NodeFacts): void {
    if (isDeepStrictEqual(this.#facts, { primaryIPs, podCIDRs })) return;
    this.#facts = { primaryIPs, podCIDRs };
    this.#devices.outdate();
  }

  /** From the next `attach`, new connections get the chosen mode. Open ones stay as they are. */
  switchNat(): void {
    this.#nat = this.chosenNat;
    this.#natSwitches.inc();
    this.#devices.outdate();
  }

  /** Fills the maps that describe the node, and attaches nothing. */
  describe(): Promise<void> {
    return this.#withDevices((devices) =>
      this.#follower.describe({
        devices,
        facts: this.#facts,
        nat: this.#natToWrite(),
        findings: new Findings(),
      }),
    );
  }

  /** Call this once the Service tables are filled. `verify` also checks and repairs what is there. */
  async attach(verify: boolean): Promise<void> {
    const findings = new Findings();
    this.#folder.lock();
    const { current } = this.#installation;
    if (verify && !isPinned(this.#folder, current)) {
      pinGeneration(this.#folder, current);
      findings.repaired('pin', 'current');
    }
    if (this.#handBack === 'finished') this.#handBack = 'none';
    await this.#converge(findings, { verify, isHandingBack: false });
    this.#attached = true;
    this.#reporter.report(findings);
    // The socket hooks cover new pods until the beat says that their devices get hooked.
    this.#stopHeartbeat ??= addon.startHeartbeat(this.tables.heartbeat.map.fd, HEARTBEAT_MS);
    await this.#installation.bringUpToDate();
  }

  /** Nothing writes the node's maps while `move` takes the flows elsewhere. */
  async handBack(move: (folder: PinFolder) => Promise<void>): Promise<void> {
    this.#attached = false;
    this.#handBack = 'unfinished';
    // A new one has no memory of the settings, so the flags that `move` sets are not reported as drift.
    this.#follower = this.#newFollower();
    await move(this.#folder);
    this.#handBack = 'finished';
  }

  /** Call this after `handBack`. */
  async detach(): Promise<void> {
    // If this is cut short, the next agent must not take the datapath for one that serves.
    rmSync(this.#folder.serving, { force: true });
    this.#attached = false;
    this.#devices.outdate();
    await this.#attachments.converge([], new Map(), false, new Findings());
    await removeStandInRoutes();
    this.#stopHeartbeat?.();
    this.#stopHeartbeat = undefined;
    this.#handBack = 'none';
  }

  /** Doubles the flow table if it is crowded. Returns false if that failed. */
  async growFlowTable(): Promise<boolean> {
    const size = this.#installation.current.manifest.maxFlows;
    const maxFlows = within(this.#flowBounds, 2 * size);
    if (maxFlows === size || !(await isCrowded(this.tables, size))) return true;
    try {
      await this.#installation.resizeFlowTable(maxFlows);
    } catch (err) {
      log.warn({ err, maxFlows }, 'Could not enlarge the flow table');
      return false;
    }
    log.info({ maxFlows }, 'Enlarged the flow table');
    return true;
  }

  #natToWrite(): NatMode {
    return (this.#nat ??= this.#attachments.isEmpty ? this.chosenNat : pinnedNatMode(this.tables));
  }

  #noteRawDevices({ network }: Devices): void {
    if (network.interfaces.some((device) => device.framing === 'raw' && network.isEdge(device)))
      this.#installation.need('raw-devices');
  }

  /** Links never move to tables that have yet to be filled. */
  async #swapLinks(): Promise<void> {
    if (!this.#attached && !exists(this.#folder.serving)) return;
    const findings = new Findings();
    const isHandingBack = !this.#attached && this.#handBack !== 'none';
    await this.#converge(findings, { verify: false, isHandingBack });
    this.#reporter.report(findings);
    // Only `attach` tells the rest of the node's state what it has found.
    this.#devices.outdate();
  }

  #converge(findings: Findings, how: { verify: boolean; isHandingBack: boolean }): Promise<void> {
    return this.#withDevices((devices) => {
      const facts = this.#facts;
      this.#noteRawDevices(devices);
      this.#folder.lock();
      if (!isDeepStrictEqual(readNote(this.#folder.serving), facts))
        writeNote(this.#folder.serving, facts);
      const [nat, { programs }] = [this.#natToWrite(), this.loaded];
      return this.#follower.converge({ devices, facts, nat, programs, findings, ...how });
    });
  }

  async #withDevices(use: (devices: Devices) => Promise<void>): Promise<void> {
    try {
      await use(await this.#devices.refresh());
    } catch (error) {
      this.#devices.outdate();
      throw error;
    }
  }
}
