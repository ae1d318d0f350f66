// The agent's side of the fast path. The programs cannot see a rule, a qdisc, a capture or an IPsec
// policy, so they give leases only while the agent keeps checking the node.
import { isDeepStrictEqual } from 'node:util';
import { Counter, Gauge, type Registry } from 'prom-client';
import type { AgentConfig } from '../../config/agent-config.ts';
import { log } from '../../log.ts';
import { NodeMap } from '../attach/node-map.ts';
import type { Stop } from '../bpf/addon.ts';
import { ETHERNET_HEADER } from '../bpf/program.ts';
import type { Datapath } from '../loader/datapath.ts';
import { kernelFeatures } from '../loader/kernel-features.ts';
import { FastMode, type FastSettings } from '../maps/layout.gen.ts';
import { type DeviceFacts, type DevicePlan, planDevices } from './devices.ts';
import { coversAll, encodeHold, type Hold, MOST_REPORTED, readHolds } from './holds.ts';
import { answerLiberalRequests } from './liberal.ts';

const CHECK_VALID_NS = 1_000_000_000n;
/** The programs give conntrack a timeout in 32 bits of milliseconds. */
const LONGEST_TIMEOUT_SECONDS = 2_000_000;
const MODES = { off: FastMode.OFF, on: FastMode.SERVICES, all: FastMode.ALL };

export interface FastPathOptions {
  readonly mode: AgentConfig['shortCut'];
  readonly registry: Registry;
  readonly datapath: Pick<Datapath, 'tables' | 'loaded'>;
}

export interface FastPathFacts extends Omit<DeviceFacts, 'countsPeerRedirects'> {
  readonly hasIpsecPolicy: boolean;
  readonly holds: readonly Hold[];
  /** Whether no rule at all has changed since the holds were found. */
  readonly areHoldsExact: () => boolean;
  readonly sysctl: (name: string) => number;
}

export class FastPath {
  readonly #options: FastPathOptions;
  readonly #devices;
  #stopAnswering: Stop | undefined;
  #isStarted = false;
  #plan: (DevicePlan & Pick<FastPathFacts, 'holds'>) | undefined;
  #pauses = 0;

  constructor(options: FastPathOptions) {
    const { tables } = (this.#options = options).datapath;
    this.#devices = new NodeMap(tables.fast_devices);
    new Counter({
      name: 'holdfast_fast_path_packets_total',
      help: "Packets that skipped the node's network stack",
      registers: [options.registry],
      collect() {
        this.reset();
        this.inc(Number(tables.fast_totals.get(0)?.packets ?? 0));
      },
    });
    new Gauge({
      name: 'holdfast_fast_path_hold',
      help: 'A rule, setting or capture that keeps flows off the fast path',
      labelNames: ['reason', 'cause', 'flows'],
      registers: [options.registry],
      collect() {
        this.reset();
        for (const { reason, cause, flows } of readHolds(tables, MOST_REPORTED))
          this.set({ reason, cause, flows }, 1);
      },
    });
  }

  /** Call this once the hooks are attached. Harmless to repeat. */
  start(): void {
    if (this.#isStarted) return;
    const { mode, datapath } = this.#options;
    const ring = datapath.loaded.maps.get('liberal_requests');
    this.#endLeases({ mode: MODES[mode], checkedUntil: 0n, tunnels: [], holdCount: 0 });
    this.#plan = undefined;
    this.#sweep();
    this.#isStarted = true;
    if (mode === 'off' || !ring) return;
    this.#stopAnswering = answerLiberalRequests(ring, (err) =>
      log.debug({ err }, 'Could not mark a conntrack entry for the fast path'),
    );
  }

  /** Lets the programs take leases for a second more, unless `pause` is called meanwhile. */
  async renew(look: () => Promise<FastPathFacts>): Promise<void> {
    const [pauses, began] = [this.#pauses, process.hrtime.bigint()];
    const facts = await look();
    const { holds, hasIpsecPolicy, sysctl } = facts;
    const plan = { ...planDevices({ ...facts, ...kernelFeatures() }), holds };
    if (!isDeepStrictEqual(plan, this.#plan)) {
      this.#endLeases({ checkedUntil: 0n });
      this.#plan = undefined;
      const entries = [...plan.flags].map(([ifindex, flags]) => ({
        key: { ifindex },
        value: { flags },
      }));
      await this.#devices.read();
      this.#devices.write(entries);
      this.#options.datapath.tables.fast_holds.write(
        holds.map((hold, key) => ({ key, value: encodeHold(hold) })),
      );
      this.#write({ holdCount: holds.length });
      this.#plan = plan;
    }
    if (pauses !== this.#pauses) return;

    let mode: FastSettings['mode'] = MODES[this.#options.mode];
    if (holds.some((hold) => coversAll('answered', hold))) mode = FastMode.HELD;
    // A decrypted packet looks like one that was sent in clear.
    if (hasIpsecPolicy) mode = FastMode.IPSEC;
    const isOn = mode >= FastMode.SERVICES;
    const timeout = (state: string): number =>
      Math.min(sysctl(`tcp_timeout_${state}`), LONGEST_TIMEOUT_SECONDS);
    this.#write({
      mode,
      checkedUntil: isOn ? began + CHECK_VALID_NS : 0n,
      tunnels: isOn && !holds.some((hold) => coversAll('tunnel', hold)) ? plan.tunnels : [],
      establishedSeconds: timeout('established'),
      closeWaitSeconds: timeout('close_wait'),
      udpSeconds: sysctl('udp_timeout'),
      leasesShortFlows: Number(facts.areHoldsExact()),
      isLiberal: sysctl('tcp_be_liberal'),
    });
    this.#sweep();
  }

  /** Has a bit for each of netfilter's hooks on which someone has a BPF program. */
  hooksWithBpf(): number {
    return this.#run('find_bpf_hooks');
  }

  /** Each flow's next packet crosses the stack, and may start a new lease. */
  endLeases(): void {
    if (this.#isStarted) this.#endLeases();
  }

  /** The same, and short flows get none until the next `renew`. */
  pauseShortFlows(): void {
    if (this.#isStarted) this.#endLeases({ leasesShortFlows: 0 });
  }

  /** Ends the leases, and gives none until the next `renew`. */
  pause(): void {
    this.#pauses++;
    if (this.#isStarted) this.#endLeases({ checkedUntil: 0n });
  }

  /** Flows go back to the stack, and lose nothing but speed. */
  stop(): void {
    this.#stopAnswering?.();
    this.#stopAnswering = undefined;
    this.pause();
    if (this.#isStarted) this.#write({ holdCount: 0 });
    this.#sweep();
    this.#isStarted = false;
  }

  /** Adds the flows' packet counts to `traffic`. */
  #sweep(): void {
    this.#run('sweep_fast_path');
  }

  #run(program: string): number {
    return this.#options.datapath.loaded.programs.get(program)?.run(ETHERNET_HEADER).verdict ?? 0;
  }

  #endLeases(changes: Partial<FastSettings> = {}): void {
    const epoch = this.#options.datapath.tables.fast_settings.get(0)?.epoch ?? 0;
    this.#write({ ...changes, epoch: (epoch + 1) >>> 0 });
  }

  #write(changes: Partial<FastSettings>): void {
    const table = this.#options.datapath.tables.fast_settings;
    const current = table.get(0);
    if (current) table.set(0, { ...current, ...changes });
  }
}
