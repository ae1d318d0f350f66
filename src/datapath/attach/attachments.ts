import { hasErrno } from '../../errors.ts';
import type { Findings } from './findings.ts';
import { type Hook, nameOfPlace, type Place } from './hooks.ts';
import type { Program } from '../bpf/program.ts';
import { attach, type Attachment, openAttachments } from './attachment.ts';
import type { PinFolder } from '../bpf/pins.ts';

export type Programs = ReadonlyMap<string, Program>;

interface Found {
  /** The id of the program that runs at a hook, if any does. */
  readonly running: number | undefined;
  readonly isMisplaced: boolean;
}

/** Everything that Holdfast has attached, starting from what an earlier agent left. */
export class Attachments {
  readonly #folder: PinFolder;
  readonly #held: Map<string, Attachment>;
  /** What this agent has seen in place, with the program's id. Any change to these is drift. */
  readonly #confirmed = new Map<string, { hook: Hook; programId: number }>();

  constructor(folder: PinFolder) {
    this.#folder = folder;
    this.#held = new Map(openAttachments(folder).map((each) => [nameOfPlace(each.place), each]));
  }

  get hooks(): Hook[] {
    return [...this.#confirmed.values()].map(({ hook }) => hook);
  }

  get isEmpty(): boolean {
    return this.#held.size === 0;
  }

  has(place: Place): boolean {
    return this.#held.has(nameOfPlace(place));
  }

  /** Attaches in the order given. One hook that fails does not hold up the others. */
  async converge(
    hooks: readonly Hook[],
    programs: Programs,
    verify: boolean,
    findings: Findings,
  ): Promise<void> {
    const wanted = new Set(hooks.map(nameOfPlace));
    const unwanted = [...this.#held.keys()].filter((name) => !wanted.has(name));
    // A device takes one XDP program, whatever the mode. Anything else goes after its successor.
    for (const name of unwanted) if (name.startsWith('xdp')) await this.#remove(name);

    // All at once, or a node with many pods would make a new one wait for hundreds of answers.
    const checks = hooks.map((hook) => {
      const confirmed = this.#confirmed.get(nameOfPlace(hook));
      const isTrusted =
        !verify && confirmed && confirmed.programId === programs.get(hook.program)?.info.id;
      return { hook, found: isTrusted ? undefined : this.#inspect(hook) };
    });
    await Promise.allSettled(checks.flatMap(({ found }) => found ?? []));

    for (const { hook, found } of checks) {
      try {
        const program = programs.get(hook.program);
        if (!program) throw new Error('this build has no such program');
        if (found) await this.#repair(hook, program, await found, findings);
        this.#confirmed.set(nameOfPlace(hook), { hook, programId: program.info.id });
      } catch (error) {
        if (hasErrno(error, 'ENODEV')) continue; // The device has gone since the dump.
        const what = `cannot attach ${hook.program} to ${hook.targetName}`;
        if (hook.mechanism === 'xdp') findings.warn(`${what}, which is left to tc`, error);
        else findings.fault(what, error);
      }
    }
    for (const name of unwanted) await this.#remove(name);
  }

  close(): void {
    for (const attachment of this.#held.values()) attachment.close();
    this.#held.clear();
  }

  async #inspect(hook: Hook): Promise<Found> {
    const held = this.#held.get(nameOfPlace(hook));
    const running = await held?.runningProgram();
    return { running, isMisplaced: running !== undefined && (await held?.isMisplaced()) === true };
  }

  async #repair(
    hook: Hook,
    program: Program,
    { running, isMisplaced }: Found,
    findings: Findings,
  ): Promise<void> {
    const name = nameOfPlace(hook);
    const expected = this.#confirmed.get(name)?.programId;
    const held = this.#held.get(name);
    if (held && running !== undefined) {
      if (running !== program.info.id || isMisplaced) await held.swap(program);
      if (held.ensurePinned()) findings.repaired('pin', name);
    } else {
      await this.#remove(name);
      this.#held.set(name, await attach(this.#folder, hook, program));
    }
    if (expected !== undefined && running !== expected) {
      findings.repaired('link', `${hook.program} on ${hook.targetName}`);
    }
  }

  async #remove(name: string): Promise<void> {
    this.#confirmed.delete(name);
    await this.#held.get(name)?.remove();
    this.#held.delete(name);
  }
}
