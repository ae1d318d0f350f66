// Keeps one reading of each part of the node, and knows from the kernel's events which are outdated.
import { EventEmitter } from 'node:events';
import type { Devices } from '../../datapath/attach/follower.ts';
import { addon } from '../../datapath/bpf/addon.ts';
import type { Destinations } from '../../datapath/netfilter/fields.ts';
import { watchFilters } from '../../datapath/netlink/clsact.ts';
import { watchInterfaces } from '../../datapath/netlink/interfaces.ts';
import { NETLINK_ROUTE, NETLINK_XFRM } from '../../datapath/netlink/message.ts';
import { watchRoutes } from '../../datapath/netlink/routes.ts';
import { hasErrno } from '../../errors.ts';
import { affectedByBpfNat } from '../hidden.ts';
import type { Job } from '../loop.ts';
import { findKubeProxy, type KubeProxySearch } from './kube-proxy.ts';
import type { KubeProxy } from './kube-proxy-verdict.ts';
import { namedByOwnNat } from './own-nat.ts';
import { Reading } from './reading.ts';
import type { Change } from './rules/nftables.ts';
import { RuleReader } from './rules/reader.ts';
import { readTrafficControl } from './tc.ts';
import { readIpsecPolicies } from './xfrm.ts';

const KUBE_PROXY_POLL_MS = { withRules: 500, without: 2000 };
/** Legacy iptables sends no events. A poll reads whole tables, so large ones are polled less often. */
const LEGACY_POLL = { shortestMs: 400, timesTaken: 20, longestMs: 5000 };
/** A firewall that never stops changing gets a bounded share of a core. The fast path waits meanwhile. */
const RULES_REST = { timesTaken: 2, longestMs: 5000 };

const groups = (...numbers: number[]): number =>
  numbers.reduce((mask, number) => mask + 2 ** (number - 1), 0);
/** RTNLGRP_NEIGH and NEXTHOP, and each family's ROUTE, RULE and NETCONF. */
const ROUTING_EVENTS = groups(3, 32, 7, 8, 24, 11, 19, 25);
/** XFRMNLGRP_EXPIRE and POLICY. */
const IPSEC_EVENTS = groups(2, 4);

export const READS = [
  'read-kube-proxy',
  'read-tc',
  'read-ipsec',
  'read-rules',
  'poll-rules',
] as const;
export type Read = (typeof READS)[number];
export type NodePart = 'devices' | 'routing' | 'tc' | 'ipsec' | Change;

export interface ObserverOptions extends KubeProxySearch {
  /** The datapath refreshes this one, since it must act on a dump that is no older than its writes. */
  readonly devices: Reading<Devices>;
  /** The socket whose nftables events are Holdfast's own. */
  readonly ownPortId: number;
}

/** Emits `changed` straight from the kernel's event, and `read` when a reading has been renewed. */
export class Observer extends EventEmitter<{ changed: [NodePart]; read: [Read] }> {
  readonly devices: Reading<Devices>;
  readonly kubeProxy: Reading<KubeProxy>;
  readonly tc = new Reading(readTrafficControl);
  readonly ipsec = new Reading(readIpsecPolicies);
  readonly rules = new Reading(() => this.#ruleReader.read());
  /** The same, but still current after a change that cannot matter to the fast path's holds. */
  readonly rulesForHolds = new Reading(() => this.rules.refresh());
  /** These follow from the rules and IPsec policies, as of the last `read`. */
  ownNat: readonly Destinations[] = [];
  affectedByBpfNat: readonly string[] = [];
  readonly #ruleReader = new RuleReader();

  constructor(options: ObserverOptions) {
    super();
    this.devices = options.devices;
    this.kubeProxy = new Reading(() => findKubeProxy(options, this.kubeProxy.latest));
    watchInterfaces(this.#outdates('devices', this.devices, this.tc));
    watchRoutes(this.#outdates('devices', this.devices));
    watchFilters(this.#outdates('tc', this.tc));
    addon.netlinkWatch(NETLINK_ROUTE, ROUTING_EVENTS, this.#outdates('routing'));
    ifSupported(() =>
      addon.netlinkWatch(NETLINK_XFRM, IPSEC_EVENTS, this.#outdates('ipsec', this.ipsec)),
    );
    ifSupported(() =>
      this.#ruleReader.watch((change) => this.#rulesChanged(change), options.ownPortId),
    );
    // Whatever changed before the watches began.
    this.devices.outdate();
  }

  /** Those that are called for. `tc` is read only for the fast path. */
  reads(needsTc: boolean): Read[] {
    const isDue: Record<Read, boolean> = {
      'read-kube-proxy': true,
      'read-tc': needsTc && this.tc.isOutdated,
      'read-ipsec': this.ipsec.isOutdated,
      'read-rules': this.rules.isOutdated || this.rulesForHolds.isOutdated,
      'poll-rules': !this.rulesForHolds.isOutdated,
    };
    return READS.filter((read) => isDue[read]);
  }

  get jobs(): Record<Read, Job> {
    const refresh = (read: Read, reading: Reading<unknown>) => async (): Promise<void> => {
      await reading.refresh();
      if (read === 'read-rules') this.ownNat = await namedByOwnNat(this.rules.latest ?? []);
      if (read === 'read-rules' || read === 'read-ipsec') await this.#findAffected();
      this.emit('read', read);
    };
    return {
      'read-kube-proxy': {
        run: refresh('read-kube-proxy', this.kubeProxy),
        restMs: () => {
          if (this.kubeProxy.isOutdated) return 0;
          return KUBE_PROXY_POLL_MS[this.kubeProxy.latest?.hasRules ? 'withRules' : 'without'];
        },
      },
      'read-tc': { run: refresh('read-tc', this.tc) },
      'read-ipsec': { run: refresh('read-ipsec', this.ipsec) },
      'read-rules': {
        run: refresh('read-rules', this.rulesForHolds),
        restMs: (tookMs) => Math.min(RULES_REST.timesTaken * tookMs, RULES_REST.longestMs),
      },
      'poll-rules': {
        run: async () => {
          if (await this.#ruleReader.hasLegacyChanged()) this.#rulesChanged('rules');
        },
        restMs: (tookMs) =>
          Math.min(
            Math.max(LEGACY_POLL.timesTaken * tookMs, LEGACY_POLL.shortestMs),
            LEGACY_POLL.longestMs,
          ),
      },
    };
  }

  /** The two reads run side by side, and the later one must have the last word. */
  async #findAffected(): Promise<void> {
    const [rules, ipsec] = [this.rules.latest, this.ipsec.latest];
    const affected = await affectedByBpfNat(rules ?? [], ipsec ?? []);
    if (rules === this.rules.latest && ipsec === this.ipsec.latest)
      this.affectedByBpfNat = affected;
  }

  #rulesChanged(change: Change): void {
    if (change !== 'verdicts') this.rules.outdate();
    if (change === 'rules') this.rulesForHolds.outdate();
    this.emit('changed', change);
  }

  #outdates(part: NodePart, ...readings: Reading<unknown>[]): () => void {
    return () => {
      for (const reading of readings) reading.outdate();
      this.emit('changed', part);
    };
  }
}

function ifSupported(watch: () => unknown): void {
  try {
    watch();
  } catch (error) {
    if (!hasErrno(error, 'EPROTONOSUPPORT')) throw error;
  }
}
