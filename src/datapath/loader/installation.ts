import { rmSync } from 'node:fs';
import { cpus } from 'node:os';
import { isDeepStrictEqual } from 'node:util';
import { log } from '../../log.ts';
import { type BpfObject, closeObject } from '../bpf/object.ts';
import { importFlows, startExpiry } from './maintenance.ts';
import { type FlowBounds, within } from './flow-growth.ts';
import {
  type Feature,
  type Generation,
  isComplete,
  type Manifest,
  openGeneration,
  pinGeneration,
  readManifest,
  requireThisNetns,
} from './generation.ts';
import { hasConntrackModule, layoutOf, loadGeneration } from './load.ts';
import type { PinFolder } from '../bpf/pins.ts';
import { planUpgrade, SERVICE_TABLES, type TableSizes } from './upgrade-plan.ts';

/** Moving a million flows takes seconds, which a new pod should not have to wait. */
const FOLLOW_DEVICES_MS = 200;

/** Points every attachment at the programs of the current generation. */
type SwapLinks = () => Promise<void>;

/**
 * The pinned programs and maps, and their replacement. A generation is pinned before any link points
 * to it, so whatever a kill interrupts, the next agent finishes by swapping links to what is pinned.
 */
export class Installation {
  readonly #folder: PinFolder;
  readonly #object: BpfObject;
  readonly #swapLinks: SwapLinks;
  /** The size that the flow table should have. */
  #maxFlows: number;
  #current: Generation | undefined;
  /** Whether the links and the expiry timer are known to use the current generation. */
  #isActive = false;
  readonly #features: Set<Feature>;

  constructor(folder: PinFolder, object: BpfObject, flows: FlowBounds, swapLinks: SwapLinks) {
    this.#folder = folder;
    this.#object = object;
    this.#swapLinks = swapLinks;
    const manifest = readManifest(folder, layoutOf(object));
    if (manifest) requireThisNetns(folder, manifest);
    this.#maxFlows = within(flows, manifest?.maxFlows ?? 0);
    // Flows may outlive the need for the others.
    this.#features = new Set(
      manifest && featuresOf(manifest).filter((each) => each !== 'raw-devices'),
    );
    folder.discardStaging();
    this.#current = manifest && openGeneration(folder, manifest);
  }

  get current(): Generation {
    if (!this.#current) throw new Error('the datapath is not loaded');
    return this.#current;
  }

  /** From the next load. */
  need(feature: Feature): void {
    this.#features.add(feature);
  }

  /** Loads nothing, and writes nothing, if what is pinned is what this agent would load. */
  async bringUpToDate(): Promise<void> {
    if (!this.#current || !isComplete(this.#current)) await this.#replace({});
    await this.#finishMovingFlows();
    if (this.#isOutdated()) await this.#replace({});
    await this.#finishMovingFlows();
    await this.#activate();
  }

  async grow(sizes: TableSizes): Promise<void> {
    await this.bringUpToDate();
    if (sizes.dsr_ports) this.need('dsr');
    await this.#replace(sizes);
    await this.#activate();
  }

  async resizeFlowTable(maxFlows: number): Promise<void> {
    this.#maxFlows = maxFlows;
    try {
      await this.bringUpToDate();
    } finally {
      // A size that cannot be loaded must not make every later check fail.
      this.#maxFlows = this.current.manifest.maxFlows;
    }
  }

  close(): void {
    if (this.#current) closeObject(this.#current);
  }

  /**
   * Finishes a migration that a killed agent began, with the programs that began it. Layout 1 wrote
   * to both of its tables, so its migrations need no finishing.
   */
  async #finishMovingFlows(): Promise<void> {
    const { manifest, maps } = this.current;
    if (!manifest.movingFlows || !maps.has('flow_migration')) return;
    await this.#activate();
    await this.#replace({});
  }

  #isOutdated(): boolean {
    const { build, maxFlows, conntrackModule } = this.current.manifest;
    return (
      build !== this.#object.id ||
      maxFlows !== this.#maxFlows ||
      conntrackModule !== hasConntrackModule() ||
      !isDeepStrictEqual(this.#features, new Set(featuresOf(this.current.manifest)))
    );
  }

  async #replace(sizes: TableSizes): Promise<void> {
    const started = performance.now();
    const old = this.#current;
    const shapes = Object.fromEntries(
      [...(old?.maps ?? [])].map(([name, map]) => [name, map.info]),
    );
    const plan = planUpgrade(
      this.#object.description.maps,
      shapes,
      this.#maxFlows,
      sizes,
      cpus().length,
    );
    const next = await loadGeneration(this.#object, this.#maxFlows, old, plan, this.#features);
    try {
      if (!old || hasLostServices(old)) rmSync(this.#folder.serving, { force: true });
      pinGeneration(this.#folder, next);
    } catch (error) {
      closeObject(next, old);
      throw error;
    }
    this.#current = next;
    this.#isActive = false;
    if (old) closeObject(old, next);

    const { build, layout, movingFlows } = next.manifest;
    const ms = Math.round(performance.now() - started);
    const previousBuild = old?.manifest.build;
    log.info({ build, layout, previousBuild, movingFlows, ...sizes, ms }, 'Loaded the datapath');
  }

  async #activate(): Promise<void> {
    if (this.#isActive) return;
    await this.#swapLinks();
    await startExpiry(this.current);
    if (this.current.manifest.movingFlows) await this.#importFlows();
    this.#isActive = true;
  }

  async #importFlows(): Promise<void> {
    let followedAt = performance.now();
    await importFlows(this.current, async () => {
      if (performance.now() - followedAt < FOLLOW_DEVICES_MS) return;
      await this.#swapLinks();
      followedAt = performance.now();
    });
  }
}

function featuresOf({ features = ['bpf-nat', 'raw-devices'] }: Manifest): readonly Feature[] {
  return features;
}

function hasLostServices({ manifest, maps }: Generation): boolean {
  return SERVICE_TABLES.some((name) => manifest.maps.includes(name) && !maps.has(name));
}
