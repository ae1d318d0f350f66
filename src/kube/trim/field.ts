import { type Address, parseAddress } from '../../net/address.ts';
import { type Cidr, parseCidr } from '../../net/cidr.ts';

export type FieldPath = readonly (string | number)[];

const NOTHING: readonly never[] = Object.freeze([]);
const MAX_SHOWN = 60;
/** As many as a slice has endpoints. Errors are slow to make, so past this the object is given up. */
export const MAX_SKIPPED = 1000;

/** A field that does not hold what Kubernetes says it holds. */
export class FieldError extends Error {
  readonly path: FieldPath;
  readonly complaint: string;

  constructor(path: FieldPath, complaint: string) {
    const steps = path.map((step) => (typeof step === 'number' ? `[${step}]` : `.${step}`));
    super(`${steps.join('').replace(/^\./, '') || 'the document'} ${complaint}`);
    this.path = path;
    this.complaint = complaint;
  }
}

/** A place in an object of unknown shape. Readers return a typed value or throw `FieldError`. */
export class Field {
  readonly value: unknown;
  readonly #skipped: FieldError[];
  readonly #parent: Field | undefined;
  readonly #step: string | number;

  /** List elements that cannot be read are left out, and their errors are added to `skipped`. */
  constructor(value: unknown, skipped: FieldError[], parent?: Field, step: string | number = '') {
    this.value = value;
    this.#skipped = skipped;
    this.#parent = parent;
    this.#step = step;
  }

  get absent(): boolean {
    return this.value === undefined || this.value === null;
  }

  get #path(): FieldPath {
    return this.#parent ? [...this.#parent.#path, this.#step] : [];
  }

  error(complaint: string): FieldError {
    return new FieldError(this.#path, complaint);
  }

  /** For labels and the like, where a key counts whatever its value. */
  has(name: string): boolean {
    return this.get(name).value !== undefined;
  }

  get(name: string): Field {
    if (this.absent) return new Field(undefined, this.#skipped, this, name);
    if (typeof this.value !== 'object' || Array.isArray(this.value)) this.#expected('a mapping');
    return new Field((this.value as Record<string, unknown>)[name], this.#skipped, this, name);
  }

  /** Reads each element, leaving out those for which `read` gives undefined. */
  list<T>(read: (element: Field) => T | undefined): readonly T[] {
    if (this.absent) return NOTHING;
    if (!Array.isArray(this.value)) this.#expected('a list');
    const results: T[] = [];
    this.value.forEach((element, index) => {
      try {
        const result = read(new Field(element, this.#skipped, this, index));
        if (result !== undefined) results.push(result);
      } catch (error) {
        if (!(error instanceof FieldError) || this.#skipped.length >= MAX_SKIPPED) throw error;
        this.#skipped.push(error);
      }
    });
    // A grown array has room for 17 elements or more; a copy has room for its own.
    return results.length > 0 ? results.slice() : NOTHING;
  }

  /** For annotations, which hold numbers and flags as strings. */
  unquoted(): Field {
    const { value } = this;
    if (typeof value !== 'string' || !/^(true|false|0|[1-9]\d{0,8})$/.test(value)) return this;
    return new Field(JSON.parse(value), this.#skipped, this.#parent, this.#step);
  }

  /** The empty string when absent. */
  text(): string {
    if (this.absent) return '';
    return typeof this.value === 'string' ? this.value : this.#expected('a string');
  }

  name(): string {
    return this.text() || this.#expected('a name');
  }

  flag(fallback: boolean): boolean {
    if (this.absent) return fallback;
    return typeof this.value === 'boolean' ? this.value : this.#expected('true or false');
  }

  integer(min: number, max: number, fallback?: number): number {
    const value = this.value ?? fallback;
    return typeof value === 'number' && Number.isInteger(value) && value >= min && value <= max
      ? value
      : this.#expected(`a whole number from ${min} to ${max}`);
  }

  oneOf<T extends string>(choices: readonly T[], fallback?: T): T {
    const value = this.absent || this.value === '' ? fallback : this.value;
    return choices.find((choice) => choice === value) ?? this.#expected(choices.join(' or '));
  }

  address(): Address {
    return parseAddress(this.text()) ?? this.#expected('an IP address');
  }

  cidr(): Cidr {
    return parseCidr(this.text().trim()) ?? this.#expected('a CIDR such as 10.0.0.0/8');
  }

  /** Milliseconds since the epoch. Times steer no traffic, so a bad one counts as absent. */
  time(): number | undefined {
    return (typeof this.value === 'string' && Date.parse(this.value)) || undefined;
  }

  #expected(what: string): never {
    throw this.error(`must be ${what}, but is ${describe(this.value)}`);
  }
}

function describe(value: unknown): string {
  if (value === undefined || value === null) return 'missing';
  if (typeof value === 'object') return Array.isArray(value) ? 'a list' : 'a mapping';
  const shown = JSON.stringify(value);
  return shown.length > MAX_SHOWN ? `${shown.slice(0, MAX_SHOWN)}...` : shown;
}
