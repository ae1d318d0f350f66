// Tracks which packet fields an nftables rule has loaded into its registers.
import { type Field, type Key, numberOf, type Slice } from './model.ts';

/** A field, or a part of one. Its `offset` counts from the start of whatever holds it. */
export type Part = Key & Slice;

const FIRST_32_BIT_REGISTER = 8;

export function wholeField(field: Field, length: number, hostOrder = false): Part {
  return { field, offset: 0, length, hostOrder };
}

/** Not decoded, but the same for all packets of a flow. */
export const UNKNOWN_PART = wholeField('unknown', 0);

export const FLOW_PART = wholeField('flow', 0);

export function varyingPart(name: string, isStateful = false): Part {
  return { ...UNKNOWN_PART, varies: { name, isStateful } };
}

export function valueIn(bytes: Buffer, { offset, length, hostOrder }: Slice): bigint {
  return numberOf(bytes.subarray(offset, offset + length), hostOrder);
}

/** What a load of `length` bytes at `start` takes from a header with these fields. */
export function partsOfHeader(header: readonly Part[], start: number, length: number): Part[] {
  const parts = header.flatMap((field): Part | [] => {
    const end = field.offset + field.length;
    const [from, to] = [Math.max(start, field.offset), Math.min(start + length, end)];
    if (from >= to) return [];
    const mask = (1n << BigInt(8 * (to - from))) - 1n;
    return {
      ...field,
      offset: from - start,
      length: to - from,
      shift: BigInt(8 * (end - to)),
      mask,
    };
  });
  const covered = parts.reduce((sum, part) => sum + part.length, 0);
  return covered < length ? [...parts, varyingPart('payload')] : parts;
}

export class Registers {
  #parts: Part[] = [];

  /** A concatenation is loaded from left to right, so whatever lay further right is over. */
  load(register: number, parts: readonly Part[]): void {
    const start = offsetOf(register);
    this.#parts = [
      ...this.#parts.filter(({ offset }) => offset < start),
      ...parts.map((part) => ({ ...part, offset: start + part.offset })),
    ];
  }

  read(register: number): Part[] {
    const start = offsetOf(register);
    const parts = this.#parts.flatMap((part) =>
      part.offset < start ? [] : { ...part, offset: part.offset - start },
    );
    return parts.length > 0 ? parts : [varyingPart('an earlier register')];
  }
}

/** The same memory has two sets of names: four registers of 16 bytes, and sixteen of 4. */
function offsetOf(register: number): number {
  return register < FIRST_32_BIT_REGISTER
    ? 16 * (register - 1)
    : 4 * (register - FIRST_32_BIT_REGISTER);
}
