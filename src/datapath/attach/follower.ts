import { addon } from '../bpf/addon.ts';
import type { Attachments, Programs } from './attachments.ts';
import type { Entry } from '../maps/entries.ts';
import { SettingsFlags } from '../maps/layout.gen.ts';
import type { Tables } from '../maps/table.ts';
import { listAddresses, listInterfaces } from '../netlink/interfaces.ts';
import type { Findings } from './findings.ts';
import { type HookOptions, planHooks } from './hooks.ts';
import { NodeMap } from './node-map.ts';
import { Network } from './network.ts';
import {
  addressEntries,
  deviceEntries,
  type NodeConfig,
  type NodeFacts,
  settingsOf,
} from './node-entries.ts';
import { StandInRoutes } from './stand-in.ts';

export interface Pass {
  readonly facts: NodeFacts;
  readonly programs: Programs;
  /** Ask the kernel about every attachment, rather than only about those that are new. */
  readonly verify: boolean;
  readonly findings: Findings;
}

/**
 * Brings the node's maps, routes and hooks in line with its devices. Each pass starts from a fresh
 * dump, so a netlink event is only a reason to look, and losing one loses nothing.
 */
export class Follower {
  readonly #config: NodeConfig;
  readonly #options: HookOptions;
  readonly #attachments: Attachments;
  readonly #netns = addon.netnsCookie();
  readonly #routes = new StandInRoutes();
  readonly #settings: Tables['settings'];
  readonly #nodeMaps;

  constructor(config: NodeConfig, options: HookOptions, tables: Tables, attachments: Attachments) {
    this.#config = config;
    this.#options = options;
    this.#attachments = attachments;
    this.#settings = tables.settings;
    this.#nodeMaps = {
      addresses: new NodeMap(tables.addresses),
      devices: new NodeMap(tables.devices),
      settings: new NodeMap(tables.settings),
    };
  }

  async converge({ facts, programs, verify, findings }: Pass): Promise<void> {
    const network = new Network(await listInterfaces(), await listAddresses());
    const view = { config: this.#config, facts, network };
    const hooks = planHooks(network, this.#options);
    const xdpHooks = hooks.filter(({ mechanism }) => mechanism === 'xdp');
    const hasXdp = (index: number): boolean =>
      xdpHooks.some((hook) => hook.target === index && this.#attachments.has(hook));
    const { addresses, devices, settings } = this.#nodeMaps;
    const write = async <K, V>(
      name: string,
      to: NodeMap<K, V>,
      entries: Entry<K, V>[],
    ): Promise<void> => {
      if (await to.converge(entries)) findings.repaired('node-map', name);
    };

    // A program must find its device and the settings from its first packet on.
    const standIns = await this.#routes.converge(view, findings);
    await write('addresses', addresses, addressEntries(view));
    await write('devices', devices, deviceEntries(view, hasXdp));
    const writeSettings = (draining: boolean): Promise<void> => {
      const value = settingsOf(view, { netns: this.#netns, standIns, draining });
      return write('settings', settings, [{ key: 0, value }]);
    };
    // No flow may open while the device that its replies arrive on could still lack its hook.
    const isPartlyAttached = this.#attachments.isEmpty || this.#isDraining();
    await writeSettings(isPartlyAttached);
    await this.#attachments.converge(hooks, programs, verify, findings);
    if (isPartlyAttached) await writeSettings(false);
    if (xdpHooks.length > 0) await write('devices', devices, deviceEntries(view, hasXdp));
  }

  /** As an agent leaves it that is killed while it first attaches, and as an uninstall does. */
  #isDraining(): boolean {
    return ((this.#settings.get(0)?.flags ?? 0) & SettingsFlags.DRAINING) !== 0;
  }
}
