// Netfilter NAT's table in the kernel. Each write goes to both of its copies in one transaction.
import { setImmediate as nextTurn } from 'node:timers/promises';
import { hasErrno, HoldfastError } from '../../errors.ts';
import { Keeper, type KeeperPlace } from '../../keeper/keeper.ts';
import { addon, type Stop } from '../bpf/addon.ts';
import { message, messagesIn, NETLINK_NETFILTER, parseAnswer } from '../netlink/message.ts';
import { type Element, elementsIn, type SetSpec, transaction } from '../netlink/nft-messages.ts';
import { type FoundChain, TableCopy } from './copies.ts';
import { type RulesetOptions, TABLE_NAME } from './ruleset.ts';
import { ALL_SETS } from './sets.ts';

const NFNLGRP_NFTABLES = 1 << 6;
const NLMSG_NOOP = 1;
/** The kernel holds a page for each change's event until the commit ends, so small ones are faster. */
const CHANGES_PER_COPY_STEP = 512;

const [owned, plain] = [new TableCopy('owned'), new TableCopy('plain')];
const BOTH = [owned, plain];

/** An element's old and new value. Undefined means that the key is absent. */
export interface ElementChange {
  readonly set: SetSpec;
  readonly key: string;
  readonly from: string | undefined;
  readonly to: string | undefined;
}

export class NatTable {
  /** Marks the events that this object's own writes cause. */
  readonly portId: number;
  readonly #socket: number;
  /** The handle changes when the table is deleted and made again, which shows a flush. */
  #plainHandle: bigint | undefined;
  #isPlainLost = false;

  /** `socket` owns the owned copy. It is the keeper's too, and may have been another agent's. */
  constructor(socket: number) {
    this.#socket = socket;
    this.portId = addon.netlinkPortId(socket);
    // Drains any answer that a dead agent left unread.
    addon.netlinkExchange(socket, message(NLMSG_NOOP, 0, []));
  }

  exists(): boolean {
    return BOTH.some((copy) => this.#handle(copy) !== undefined);
  }

  /**
   * Gives both copies every set, with the same elements, and touches no rule. Returns whether either
   * copy existed. Nothing else may be written until it has ended.
   */
  async installSets(): Promise<boolean> {
    const existed = this.exists();
    const isOwnedServing = this.#chains(owned).length > 0;
    // Sets that nft 1.1 has loaded from a saved ruleset crash nft 1.0, which many pods still have.
    if (isOwnedServing && this.#hasForeignSets()) this.#commit(plain.remove());
    for (const copy of BOTH) {
      try {
        this.#commit([copy.ensure(), ...copy.addSets()]);
      } catch (error) {
        // Something of another shape has taken the name of a set.
        if (copy === owned && !hasErrno(error, 'EEXIST')) throw error;
        this.#commit([...copy.remove(), copy.ensure(), ...copy.addSets()]);
      }
    }
    this.#plainHandle = this.#handle(plain);
    this.#isPlainLost = this.#plainHandle === undefined;
    // Copy from the table that is serving, so that traffic never sees a partial set.
    const [source, target] = isOwnedServing ? [owned, plain] : [plain, owned];
    try {
      if (existed) await this.#copyElements(source, target);
    } catch (error) {
      if (!this.#hasLostPlain()) throw error;
    }
    return existed;
  }

  /** Makes both copies' rules right at one instant. A new owned copy goes into service with it. */
  installRules(options: RulesetOptions): void {
    this.#write(BOTH, (copy) =>
      copy.rewrite(options, this.#chains(copy), copy.namedSetsIn(this.#dump(copy.listSets()))),
    );
  }

  /** Reads off the event loop. */
  async *elementsOf(set: SetSpec, copy = owned): AsyncGenerator<Element[]> {
    const answer = await addon.netlinkRequest(NETLINK_NETFILTER, copy.listElements(set));
    // An interrupted dump is accepted: a change to any table sets that flag, and a change to ours
    // causes another read anyway.
    for (const payload of parseAnswer(answer).payloads) yield elementsIn(payload);
  }

  /** One transaction. */
  change(changes: readonly ElementChange[], copies = BOTH): void {
    const bySet = ALL_SETS.map((set) => {
      const [keys, elements] = [[] as string[], [] as Element[]];
      for (const { set: each, key, from, to } of changes) {
        if (each !== set) continue;
        if (from !== undefined) keys.push(key);
        if (to !== undefined) elements.push({ key, value: to });
      }
      return { set, keys, elements };
    });
    this.#write(copies, (copy) =>
      bySet.flatMap(({ set, keys, elements }) => [
        ...copy.deleteElements(set, keys),
        ...copy.addElements(set, elements),
      ]),
    );
  }

  /** The chains stay, since conntrack translates open connections only while a NAT chain exists. */
  empty(): void {
    this.#write(BOTH, (copy) => ALL_SETS.map((set) => copy.flushSet(set)));
  }

  remove(): void {
    if (this.exists()) this.#commit(BOTH.flatMap((copy) => copy.remove()));
    [this.#plainHandle, this.#isPlainLost] = [undefined, false];
  }

  /**
   * Calls back when someone else has changed the plain copy. If events are lost, as when a long
   * blocklist is loaded, only its deletion or replacement counts: it has no say meanwhile.
   */
  watch(changed: () => void): Stop {
    const take = (events: Buffer | undefined): void => {
      const isChanged = events
        ? events.includes(TABLE_NAME) && [...messagesIn(events)].some(isPlain)
        : this.#hasLostPlain();
      if (isChanged) changed();
    };
    return addon.netlinkWatch(NETLINK_NETFILTER, NFNLGRP_NFTABLES, take, this.portId);
  }

  /**
   * After a flush the owned copy is written alone, so that no number of flushes holds up a change.
   * `watch` reports the flush, and the next `installSets` makes up for what was missed.
   */
  #write(copies: readonly TableCopy[], messagesFor: (copy: TableCopy) => Buffer[]): void {
    const remaining = copies.filter((copy) => copy === owned || !this.#isPlainLost);
    try {
      const batch = remaining.flatMap(messagesFor);
      if (batch.length > 0) this.#commit(batch);
    } catch (error) {
      if (!remaining.includes(plain) || !this.#hasLostPlain()) throw error;
      this.#write(copies, messagesFor);
    }
  }

  #hasForeignSets(): boolean {
    const found = this.#dump(plain.listSets());
    return ALL_SETS.some((set) => plain.isForeignIn(found, set));
  }

  #hasLostPlain(): boolean {
    return (this.#isPlainLost ||= this.#handle(plain) !== this.#plainHandle);
  }

  async #copyElements(source: TableCopy, target: TableCopy): Promise<void> {
    for (const set of ALL_SETS) {
      if (this.#isPlainLost) return;
      const [wanted, found] = [await this.#read(set, source), await this.#read(set, target)];
      const changes: ElementChange[] = [];
      // Deletions come first, since the kernel refuses a range that overlaps another.
      for (const [key, from] of found) {
        if (!wanted.has(key)) changes.push({ set, key, from, to: undefined });
      }
      for (const [key, to] of wanted) {
        if (found.get(key) !== to) changes.push({ set, key, from: found.get(key), to });
      }
      for (let start = 0; start < changes.length; start += CHANGES_PER_COPY_STEP) {
        this.change(changes.slice(start, start + CHANGES_PER_COPY_STEP), [target]);
        await nextTurn();
      }
    }
  }

  async #read(set: SetSpec, copy: TableCopy): Promise<Map<string, string>> {
    const elements = new Map<string, string>();
    for await (const page of this.elementsOf(set, copy)) {
      for (const { key, value } of page) elements.set(key, value);
      await nextTurn();
    }
    return elements;
  }

  #chains(copy: TableCopy): FoundChain[] {
    return copy.chainsIn(this.#dump(copy.listChains()));
  }

  #handle(copy: TableCopy): bigint | undefined {
    return copy.handleIn(this.#dump(copy.listTables()));
  }

  #dump(request: Buffer): Buffer[] {
    try {
      return parseAnswer(addon.netlinkExchange(this.#socket, request)).payloads;
    } catch (error) {
      // A kernel without nftables answers EINVAL. That is no fault, since BPF NAT needs no table.
      if (hasErrno(error, 'EINVAL', 'ENOENT')) return [];
      throw error;
    }
  }

  #commit(batch: readonly Buffer[]): void {
    try {
      parseAnswer(addon.netlinkExchange(this.#socket, transaction(batch)));
    } catch (cause) {
      if (!hasErrno(cause, 'EPERM')) throw cause;
      const advice = 'Stop any other Holdfast agent, and any holdfast-keeper of another --bpf-root';
      throw new HoldfastError('conflict', `another process owns the table. ${advice}`, { cause });
    }
  }
}

const isPlain = plain.isAboutTable.bind(plain);

/**
 * Removes both copies and the keeper. Connections that they translated need some other NAT chain to
 * go on, such as kube-proxy's.
 */
export async function removeNatTable(place: KeeperPlace): Promise<void> {
  const keeper = await Keeper.open(place);
  new NatTable(keeper.socket).remove();
  await keeper.close();
}
