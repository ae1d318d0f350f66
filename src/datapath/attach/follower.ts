import type { NatMode } from '../../config/agent-config.ts';
import type { Address, Family } from '../../net/address.ts';
import { addon } from '../bpf/addon.ts';
import type { Attachments, Programs } from './attachments.ts';
import { encode } from '../maps/codec.ts';
import { MAPS, SettingsFlags } from '../maps/layout.gen.ts';
import type { Tables } from '../maps/table.ts';
import type { LocalRoute } from '../netlink/routes.ts';
import type { Findings } from './findings.ts';
import { type Hook, type HookOptions, planHooks, RAW_PROGRAMS } from './hooks.ts';
import { NodeMap } from './node-map.ts';
import type { Network } from './network.ts';
import {
  addressEntries,
  deviceEntries,
  macEntries,
  type NodeConfig,
  type NodeFacts,
  type NodeView,
  settingsOf,
  subnetEntries,
} from './node-entries.ts';
import { StandInRoutes } from './stand-in.ts';
import { readTimeouts } from './timeouts.ts';

export interface Devices {
  readonly network: Network;
  readonly standInRoutes: readonly LocalRoute[];
  readonly defaultRoutes: Readonly<Record<Family, boolean>>;
}

export interface Description {
  readonly devices: Devices;
  readonly facts: NodeFacts;
  readonly nat: NatMode;
  readonly findings: Findings;
}

export interface Pass extends Description {
  readonly programs: Programs;
  /** Ask the kernel about every attachment, rather than only about those that are new. */
  readonly verify: boolean;
  /** Leave the flags by which a hand-back holds the hooks back. */
  readonly isHandingBack: boolean;
}

/** Brings the node's maps, routes and hooks in line with its devices. */
export class Follower {
  readonly #config: NodeConfig;
  readonly #options: HookOptions;
  readonly #attachments: Attachments;
  readonly #netns = addon.netnsCookie();
  readonly #routes = new StandInRoutes();
  readonly #settings: Tables['settings'];
  readonly #heartbeat: Tables['heartbeat'];
  readonly #nodeMaps;

  constructor(config: NodeConfig, options: HookOptions, tables: Tables, attachments: Attachments) {
    this.#config = config;
    this.#options = options;
    this.#attachments = attachments;
    this.#settings = tables.settings;
    this.#heartbeat = tables.heartbeat;
    this.#nodeMaps = {
      addresses: new NodeMap(tables.addresses),
      devices: new NodeMap(tables.devices),
      macs: new NodeMap(tables.macs),
      settings: new NodeMap(tables.settings),
      subnets: new NodeMap(tables.subnets),
      tcp_timeouts: new NodeMap(tables.tcp_timeouts),
    };
  }

  /** Writes the maps, and changes nothing else on the node. */
  async describe(pass: Description): Promise<void> {
    this.#describe(await this.#begin(pass), pass, [], {});
  }

  async converge(pass: Pass): Promise<void> {
    const { devices, programs, verify, findings } = pass;
    const view = await this.#begin(pass);
    // These programs are loaded on demand, and attached in the pass after that.
    const hooks = planHooks(view.network, this.#options).filter(
      ({ program }) => programs.has(program) || !RAW_PROGRAMS.includes(program),
    );
    const xdpHooks = hooks.filter(({ mechanism }) => mechanism === 'xdp');
    // A program must find its device and the settings from its first packet on.
    const standIns = await this.#routes.converge(view, devices.standInRoutes, findings);
    const finishAttaching = this.#describe(view, pass, xdpHooks, standIns);
    await this.#attachments.converge(hooks, programs, verify, findings);
    finishAttaching();
  }

  /** Reads the maps back, so that only what differs is written. */
  async #begin({ devices, facts, findings }: Description): Promise<NodeView> {
    const reads = Object.entries(this.#nodeMaps).map(async ([name, map]) => {
      if (await map.read()) findings.repaired('node-map', name);
    });
    await Promise.all(reads);
    return { config: this.#config, facts, network: devices.network };
  }

  /** Returns what is left to write once the hooks are in place. */
  #describe(
    view: NodeView,
    { devices: { defaultRoutes }, nat, isHandingBack }: Description & Partial<Pass>,
    xdpHooks: readonly Hook[],
    standIns: Partial<Record<Family, Address>>,
  ): () => void {
    const hasXdp = (index: number): boolean =>
      xdpHooks.some((hook) => hook.target === index && this.#attachments.has(hook));
    const maps = this.#nodeMaps;
    const timeouts = readTimeouts(this.#config.flowTimeouts);
    maps.tcp_timeouts.write([{ key: 0, value: timeouts }]);
    maps.macs.write(macEntries(view));
    maps.subnets.write(subnetEntries(view));
    maps.addresses.write(addressEntries(view));
    maps.devices.write(deviceEntries(view, hasXdp));
    const writeSettings = (draining: boolean): void => {
      if (isHandingBack) return;
      const value = settingsOf(view, {
        netns: this.#netns,
        standIns,
        draining,
        nat,
        timeouts,
        defaultRoutes,
      });
      maps.settings.write([{ key: 0, value }]);
    };
    // No flow may open while the device that its replies arrive on could still lack its hook.
    const isPartlyAttached =
      this.#attachments.isEmpty || hasFlag(this.#settings, SettingsFlags.DRAINING);
    writeSettings(isPartlyAttached);
    return () => {
      if (isPartlyAttached) {
        // Or the socket hooks would take every pod for one that was born with no agent.
        this.#heartbeat.set(0, { at: process.hrtime.bigint() });
        writeSettings(false);
      }
      if (xdpHooks.length > 0) maps.devices.write(deviceEntries(view, hasXdp));
    };
  }
}

export function pinnedNatMode({ settings }: Tables): NatMode {
  return hasFlag(settings, SettingsFlags.NETFILTER) ? 'netfilter' : 'bpf';
}

/** Each of the node's plans asks, so the rest of the settings is not decoded. */
function hasFlag({ map }: Tables['settings'], flag: number): boolean {
  const [offset, flags] = MAPS.settings.value.fields.flags;
  const bytes = map.lookup(encode(MAPS.settings.key, 0));
  return bytes !== undefined && (flags.read(bytes, offset) & flag) !== 0;
}
