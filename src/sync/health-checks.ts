import { EventEmitter } from 'node:events';
import { isDeepStrictEqual } from 'node:util';
import type { ObjectKey } from '../kube/objects.ts';
import { log } from '../log.ts';
import { FAMILIES, type Family } from '../net/address.ts';

/** What a Service's `healthCheckNodePort` needs to know and the maps do not hold. */
export interface HealthCheck {
  readonly service: ObjectKey;
  readonly port: number;
  readonly families: readonly {
    readonly family: Family;
    /** Distinct ready addresses in the programmed Local sets. */
    readonly localEndpoints: number;
    /** In decimal, a port that has one of them. Its record shows whether the count still holds. */
    readonly portId: string;
  }[];
}

/** Small JSON values that last as long as the pins do. */
export interface Notes {
  names(): string[];
  read(name: string): unknown;
  /** Undefined removes the note. */
  write(name: string, content: unknown): void;
}

const INELIGIBLE = 'node-ineligible';

/** What balancers are told, kept beside the pins so that it survives a restart with no API server. */
export class HealthChecks extends EventEmitter<{ change: [service: ObjectKey] }> {
  readonly #notes: Notes;
  readonly #byService = new Map<ObjectKey, HealthCheck>();
  /** The same, by the name of the note. A port may pass from one Service to another. */
  readonly #wanted = new Map<string, HealthCheck | true>();

  constructor(notes: Notes) {
    super();
    this.#notes = notes;
    for (const name of notes.names()) {
      const note = notes.read(name);
      if (name === INELIGIBLE) this.#wanted.set(name, true);
      if (!isHealthCheck(note) || name !== String(note.port)) continue;
      this.#byService.set(note.service, note);
      this.#wanted.set(name, note);
    }
  }

  get nodeEligible(): boolean {
    return !this.#wanted.has(INELIGIBLE);
  }

  set nodeEligible(eligible: boolean) {
    if (eligible !== this.nodeEligible) this.#save(INELIGIBLE, eligible ? undefined : true);
  }

  services(): ObjectKey[] {
    return [...this.#byService.keys()];
  }

  of(service: ObjectKey): HealthCheck | undefined {
    return this.#byService.get(service);
  }

  set(service: ObjectKey, check: HealthCheck | undefined): void {
    const before = this.#byService.get(service);
    if (isDeepStrictEqual(before, check)) return;
    if (before && before.port !== check?.port && this.#wanted.get(String(before.port)) === before) {
      this.#save(String(before.port), undefined);
    }
    if (check) {
      this.#save(String(check.port), check);
      this.#byService.set(service, check);
    } else this.#byService.delete(service);
    this.emit('change', service);
  }

  /** Undoes changes from outside, and repeats writes that have failed. */
  restoreNotes(): void {
    const found = new Set(this.#notes.names());
    for (const name of found) if (!this.#wanted.has(name)) this.#notes.write(name, undefined);
    for (const [name, note] of this.#wanted) if (!found.has(name)) this.#notes.write(name, note);
  }

  #save(name: string, note: HealthCheck | true | undefined): void {
    if (note) this.#wanted.set(name, note);
    else this.#wanted.delete(name);
    try {
      this.#notes.write(name, note);
    } catch (err) {
      log.warn({ err, note: name }, 'Could not save a health check beside the pins');
    }
  }
}

function isHealthCheck(note: unknown): note is HealthCheck {
  const { service, port, families } = Object(note) as Record<string, unknown>;
  const isCount = (each: unknown): boolean => {
    const { family, localEndpoints, portId } = Object(each) as Record<string, unknown>;
    const isFamily = FAMILIES.includes(family as Family);
    return isFamily && Number.isInteger(localEndpoints) && /^\d+$/.test(String(portId));
  };
  return (
    typeof service === 'string' &&
    typeof port === 'number' &&
    Array.isArray(families) &&
    families.every(isCount)
  );
}
