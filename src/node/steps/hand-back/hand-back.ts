// Moves a node's flows from BPF NAT to conntrack, and leaves new ones to kube-proxy.
import { rmSync } from 'node:fs';
import { setTimeout as sleep } from 'node:timers/promises';
import { formatDuration } from '../../../config/duration.ts';
import { counted } from '../../../counted.ts';
import { exists, type PinFolder, writeNote } from '../../../datapath/bpf/pins.ts';
import {
  forgetFlows,
  isBypassed,
  startBypass,
  startDraining,
} from '../../../datapath/loader/remove.ts';
import type { Tables } from '../../../datapath/maps/table.ts';
import { listUdpSockets, type UdpSocket } from '../../../datapath/netlink/sockets.ts';
import { messageOf } from '../../../errors.ts';
import { STAND_INS } from '../../../model/frontends.ts';
import { FAMILIES, type Family, familyOf } from '../../../net/address.ts';
import { Exporter } from './exporter.ts';
import { collectFlows, flowBatches, isOpen, keyOf, worthKeeping } from './flows.ts';
import { deleteInterimEntries } from './interim.ts';
import { withoutTcpPickUp } from './guard.ts';
import { type Flow, isOwn, isPortClash, isToStandIn } from './plan.ts';
import { resetTcp } from './reset.ts';
import { readSocketFlows } from './sockets.ts';
import { replaceStaleEntries } from './stale-entries.ts';

/** For handshakes to finish, and for answers to reach sockets while their hooks are there. */
const GRACE_MS = 1000;
const POLL_MS = 500;
const PROGRESS_MS = 10_000;

export interface HandBackOptions {
  /** Those that kube-proxy has rules for: conntrack translates only while a NAT chain stays. */
  readonly families: readonly Family[];
  /** How long connections that conntrack cannot take have to end. */
  readonly drainTimeoutMs: number;
  readonly onProgress: (message: string) => void;
}

export interface HandBackResult {
  /** TCP and SCTP connections and UDP flows that conntrack now translates. */
  readonly connectionsKept: number;
  readonly connectionsCut: number;
}

/**
 * Afterwards the programs are still attached, but hold no flow and pass everything untouched, until
 * the settings are next written. An agent that calls this must not write them meanwhile.
 */
export async function handBack(
  folder: PinFolder,
  tables: Tables,
  options: HandBackOptions,
): Promise<HandBackResult> {
  const [wasBegun, wasExported] = [exists(folder.handingBack), isBypassed(tables)];
  if (options.families.length > 0) writeNote(folder.handingBack, true);
  let result = { connectionsKept: 0, connectionsCut: 0 };
  // Since the bypass, conntrack has followed the connections and the flow table has not.
  if (wasExported) await forgetFlows(tables);
  else result = await exportFlows(tables, options);
  if (wasBegun || wasExported) await deleteInterimEntries();
  rmSync(folder.handingBack, { force: true });
  return result;
}

async function exportFlows(tables: Tables, options: HandBackOptions): Promise<HandBackResult> {
  const isWorthKeeping = await worthKeeping(tables);
  const exporter = new Exporter();
  try {
    return await new HandBack({ tables, exporter, isWorthKeeping, ...options }).run();
  } finally {
    exporter.close();
  }
}

interface Parts extends HandBackOptions {
  readonly tables: Tables;
  readonly exporter: Exporter;
  readonly isWorthKeeping: (flow: Flow) => boolean;
}

class HandBack {
  readonly #parts: Parts;
  /** The keys of the flows that conntrack would not take. */
  readonly #refused = new Set<string>();
  readonly #portClashes = new Set<string>();
  /** Those of the node's sockets on the stand-in address that conntrack will serve. */
  readonly #standInPorts = new Set<number>();
  readonly #warnings = new Set<string>();

  constructor(parts: Parts) {
    this.#parts = parts;
  }

  async run(): Promise<HandBackResult> {
    const { tables, exporter, families } = this.#parts;
    // First, since draining stops the hook that translates these.
    this.#export(await readSocketFlows(tables, await this.#udpSockets()));
    startDraining(tables);
    if (families.length > 0) await sleep(GRACE_MS);

    for (const error of await this.#guarded(() => replaceStaleEntries(tables)))
      this.#warnOnce(`Conntrack refused a connection that was on the fast path: ${error}`);

    const startedAt = performance.now();
    const left = await this.#guarded(() => this.#exportMostFlows());
    const last = (await this.#waitForTheRest()) ? await collectFlows(tables, goesLast) : left;
    const cut = await this.#guarded(async () => {
      const standIns = await this.#exportLastFlows(last);
      startBypass(tables);
      return (await this.#settle(startedAt)) + (await this.#abortStranded(standIns));
    });

    // In this order, so that an agent that starts after an interruption finds each flow whole.
    await forgetFlows(tables);
    exporter.cleanUp();
    return { connectionsKept: exporter.exported, connectionsCut: cut };
  }

  /** Returns those that go last, to save reading the table again. */
  async #exportMostFlows(): Promise<Flow[]> {
    const { tables } = this.#parts;
    const few = await collectFlows(tables, (flow) => !isOrdinary(flow));
    // Port clashes at egress go first: exporting one frees a tuple that an ordinary flow needs.
    this.#export(few.filter((flow) => !goesLast(flow)));
    for await (const batch of flowBatches(tables, isOrdinary)) this.#export(batch);
    return few.filter(goesLast);
  }

  /** Returns the sockets on the stand-in address. */
  async #exportLastFlows(last: readonly Flow[]): Promise<UdpSocket[]> {
    const addresses = Object.values(STAND_INS);
    const standIns = (await this.#udpSockets()).filter(({ peer }) => addresses.includes(peer));
    const ports = new Set(standIns.map(({ port }) => port));
    const flows = last.filter((flow) => !isStandInUdp(flow) || ports.has(flow.client.port));
    const kept = this.#export(flows);
    for (const flow of kept.filter(isStandInUdp)) this.#standInPorts.add(flow.client.port);
    return standIns;
  }

  /** Returns the flows that were kept. */
  #export(flows: readonly Flow[]): Flow[] {
    const { exporter, isWorthKeeping } = this.#parts;
    const wanted = flows.filter((flow) => isWorthKeeping(flow) && this.#hasNat(flow));
    for (const flow of wanted.filter(isPortClash)) this.#portClashes.add(keyOf(flow));
    const refusals = exporter.export(wanted);
    for (const { flow, reason } of refusals) {
      this.#refused.add(keyOf(flow));
      if (isOpen(flow)) this.#warnOnce(`Conntrack refused a connection: ${reason}`);
    }
    return refusals.length > 0 ? wanted.filter((flow) => !this.#isLost(flow)) : wanted;
  }

  /** Waits for the flows that conntrack refused to end. Returns false if there can be none. */
  async #waitForTheRest(): Promise<boolean> {
    const { tables, drainTimeoutMs, families, onProgress } = this.#parts;
    if (families.length === FAMILIES.length && this.#refused.size === 0) return false;
    const deadline = performance.now() + drainTimeoutMs;
    let nextReport = 0;
    while (performance.now() < deadline) {
      let open = 0;
      const willBeCut = (flow: Flow): boolean => isOpen(flow) && this.#isLost(flow);
      for await (const batch of flowBatches(tables, willBeCut)) open += batch.length;
      if (open === 0) break;
      const now = performance.now();
      if (now >= nextReport) {
        nextReport = now + PROGRESS_MS;
        const left = formatDuration(Math.ceil(Math.max(0, deadline - now) / 1000) * 1000);
        const which = `${counted(open, 'connection')} that kube-proxy cannot take over`;
        onProgress(`Waiting for ${which}, for at most ${left}`);
      }
      await sleep(POLL_MS);
    }
    return true;
  }

  /** Reads the flow table, which no longer changes, once more. Returns how many flows are cut. */
  async #settle(startedAt: number): Promise<number> {
    const { tables, exporter } = this.#parts;
    let cut = 0;
    for await (const batch of flowBatches(tables, () => true)) {
      const tcp = batch.filter(({ protocol }) => protocol === 'TCP');
      // Even while draining, one of kube-proxy's connections can clash with a closed flow.
      this.#export(tcp.filter((flow) => this.#isNewClash(flow, startedAt)));
      exporter.correctTimeouts(tcp.filter((flow) => wasBusySince(flow, startedAt)));

      for (const flow of batch) {
        if (!isOpen(flow) || !this.#isLost(flow) || isStandInUdp(flow)) continue;
        cut++;
        if (flow.protocol === 'TCP' && !resetTcp(flow))
          this.#warnOnce('A client could not be sent its reset');
      }
    }
    return cut;
  }

  /** With no entry, a socket on the stand-in address would go on sending into the void. */
  async #abortStranded(standIns: readonly UdpSocket[]): Promise<number> {
    const stranded = standIns.filter(({ port }) => !this.#standInPorts.has(port));
    for (const socket of stranded) {
      await socket.abort().catch((error: unknown) => {
        this.#warnOnce(`A UDP socket of the node could not be aborted: ${messageOf(error)}`);
      });
    }
    if (this.#standInPorts.size > 0) {
      const sockets = counted(this.#standInPorts.size, 'connected UDP socket');
      this.#warnOnce(`${sockets} of the node cannot change backend until reopened`);
    }
    return stranded.length;
  }

  #isNewClash(flow: Flow, since: number): boolean {
    return isPortClash(flow) && wasBusySince(flow, since) && !this.#portClashes.has(keyOf(flow));
  }

  #hasNat({ frontend }: Flow): boolean {
    return this.#parts.families.includes(familyOf(frontend.address));
  }

  #isLost(flow: Flow): boolean {
    return !this.#hasNat(flow) || (this.#refused.size > 0 && this.#refused.has(keyOf(flow)));
  }

  #udpSockets(): Promise<UdpSocket[]> {
    return listUdpSockets().catch((error: unknown) => {
      this.#warnOnce(`The node's UDP sockets cannot be listed: ${messageOf(error)}`);
      return [];
    });
  }

  #guarded<T>(work: () => Promise<T>): Promise<T> {
    if (this.#parts.families.length === 0) return work();
    return withoutTcpPickUp(work, (reason) =>
      this.#warnOnce(`nftables is not available (${reason}), so a busy connection may be reset`),
    );
  }

  #warnOnce(message: string): void {
    if (!this.#warnings.has(message)) this.#parts.onProgress(message);
    this.#warnings.add(message);
  }
}

/**
 * These are exported just before the bypass. The node's own flows leave BPF NAT the moment they are
 * exported, and a clash at ingress needs the very tuple that another flow's half-translated packets
 * have.
 */
const goesLast = (flow: Flow): boolean => isOwn(flow) || (isForwarded(flow) && isPortClash(flow));
const isForwarded = (flow: Flow): boolean => flow.innerSource !== undefined;
const isOrdinary = (flow: Flow): boolean => isForwarded(flow) && !isPortClash(flow);
const isStandInUdp = (flow: Flow): boolean => flow.protocol === 'UDP' && isToStandIn(flow);

function wasBusySince({ idleSeconds }: Flow, moment: number): boolean {
  return idleSeconds * 1000 <= performance.now() - moment;
}
