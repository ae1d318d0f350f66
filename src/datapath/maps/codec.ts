// The parts that layout.gen.ts builds its codecs from.
import { endianness } from 'node:os';
import { type Address, ADDRESS_BYTES, readAddress, writeAddress } from '../../net/address.ts';

export interface Codec<T> {
  readonly size: number;
  /** Where the seal is, in a struct that has one. */
  readonly sealOffset?: number | undefined;
  read(bytes: Buffer, offset: number): T;
  /** Leaves padding and the seal alone, so start from zeros. */
  write(value: T, bytes: Buffer, offset: number): void;
  /** The value for people and JSON: enumerations by name, ids in hexadecimal. */
  describe(value: T): unknown;
}

export type ValueOf<C> = C extends Codec<infer T> ? T : never;
export type Enumeration = Readonly<Record<string, number>>;

type Fields = Readonly<Record<string, readonly [offset: number, codec: Codec<unknown>]>>;
type StructOf<F extends Fields> = { readonly [Name in keyof F]: ValueOf<F[Name][1]> };

export interface MapLayout<K, V> {
  readonly key: Codec<K>;
  readonly value: Codec<V>;
}

const LITTLE = endianness() === 'LE';

function scalar<T>(size: number, read: Codec<T>['read'], write: Codec<T>['write']): Codec<T> {
  return { size, read, write, describe: (value) => value };
}

export const u8 = scalar<number>(
  1,
  (bytes, at) => bytes.readUInt8(at),
  (value, bytes, at) => bytes.writeUInt8(value, at),
);
export const be16 = scalar<number>(
  2,
  (bytes, at) => bytes.readUInt16BE(at),
  (value, bytes, at) => bytes.writeUInt16BE(value, at),
);
export const u16 = scalar<number>(
  2,
  (bytes, at) => (LITTLE ? bytes.readUInt16LE(at) : bytes.readUInt16BE(at)),
  (value, bytes, at) => (LITTLE ? bytes.writeUInt16LE(value, at) : bytes.writeUInt16BE(value, at)),
);
export const be32 = scalar<number>(
  4,
  (bytes, at) => bytes.readUInt32BE(at),
  (value, bytes, at) => bytes.writeUInt32BE(value, at),
);
export const u32 = scalar<number>(
  4,
  (bytes, at) => (LITTLE ? bytes.readUInt32LE(at) : bytes.readUInt32BE(at)),
  (value, bytes, at) => (LITTLE ? bytes.writeUInt32LE(value, at) : bytes.writeUInt32BE(value, at)),
);
export const s32 = scalar<number>(
  4,
  (bytes, at) => u32.read(bytes, at) | 0,
  (value, bytes, at) => u32.write(value >>> 0, bytes, at),
);

// Buffer's own 64-bit methods do their arithmetic in bigints, several times slower than this.
const wide = new BigUint64Array(1);
const wideBytes = new Uint8Array(wide.buffer);
export const u64 = scalar<bigint>(
  8,
  (bytes, at) => {
    for (let i = 0; i < 8; i++) wideBytes[i] = bytes[at + i] ?? 0;
    return wide[0] ?? 0n;
  },
  (value, bytes, at) => {
    wide[0] = value;
    bytes.set(wideBytes, at);
  },
);

export function formatId(id: bigint): string {
  return id.toString(16).padStart(16, '0');
}

export const portId: Codec<bigint> = { ...u64, describe: formatId };

/** All zeros, which the layouts use for "none", reads as `::`. */
export const address = scalar<Address>(ADDRESS_BYTES, readAddress, writeAddress);
export const NO_ADDRESS: Address = '::';

/** Padded with zeros, and cut short so that at least one remains. */
export function text(size: number): Codec<string> {
  return scalar(
    size,
    (bytes, at) => bytes.toString('utf8', at, at + size).split('\0', 1)[0] ?? '',
    (value, bytes, at) => bytes.write(value, at, size - 1),
  );
}

const namesByValue = new WeakMap<Enumeration, Map<number, string>>();

/** `FLOW_OPENED` becomes `flow-opened`; a value without a name stays a number. */
export function nameOf(enumeration: Enumeration, value: number): string {
  let names = namesByValue.get(enumeration);
  if (!names) {
    const members = Object.entries(enumeration);
    names = new Map(members.map(([name, each]) => [each, name.toLowerCase().replaceAll('_', '-')]));
    namesByValue.set(enumeration, names);
  }
  return names.get(value) ?? String(value);
}

export function namesOf(enumeration: Enumeration, bits: number): string[] {
  const names = [];
  for (let rest = bits; rest !== 0; rest &= rest - 1) {
    names.push(nameOf(enumeration, (rest & -rest) >>> 0));
  }
  return names;
}

export function oneOf(base: Codec<number>, enumeration: Enumeration): Codec<number> {
  return { ...base, describe: (value) => nameOf(enumeration, value) };
}

export function anyOf(base: Codec<number>, enumeration: Enumeration): Codec<number> {
  return { ...base, describe: (value) => namesOf(enumeration, value) };
}

export function array<T>(element: Codec<T>, length: number): Codec<readonly T[]> {
  return {
    size: element.size * length,
    read: (bytes, at) =>
      Array.from({ length }, (_, i) => element.read(bytes, at + i * element.size)),
    write(values, bytes, at) {
      values
        .slice(0, length)
        .forEach((each, i) => element.write(each, bytes, at + i * element.size));
    },
    describe: (values) => values.map((each) => element.describe(each)),
  };
}

/** The members of a union overlap: all are read, and those that are present are written. */
export function struct<F extends Fields>(
  size: number,
  fields: F,
  sealOffset?: number,
): Codec<StructOf<F>> & { readonly fields: F } {
  const members = Object.entries(fields).map(([name, [offset, codec]]) => ({
    name,
    offset,
    codec,
  }));
  return {
    size,
    sealOffset,
    fields,
    read(bytes, at) {
      const value: Record<string, unknown> = {};
      for (const { name, offset, codec } of members) value[name] = codec.read(bytes, at + offset);
      return value as StructOf<F>;
    },
    write(value, bytes, at) {
      for (const { name, offset, codec } of members) {
        const member = value[name];
        if (member !== undefined) codec.write(member, bytes, at + offset);
      }
    },
    describe(value) {
      const present = members.filter(({ name }) => value[name] !== undefined);
      return Object.fromEntries(
        present.map(({ name, codec }) => [name, codec.describe(value[name])]),
      );
    },
  };
}

export function encode<T>(codec: Codec<T>, value: T): Buffer {
  const bytes = Buffer.alloc(codec.size);
  codec.write(value, bytes, 0);
  return bytes;
}
