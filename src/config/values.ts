// The kinds of value that a flag or a configuration field can hold.
import { type Address, parseAddress } from '../net/address.ts';
import { type Cidr, formatCidr, parseCidr } from '../net/cidr.ts';
import { formatDuration, parseDuration } from './duration.ts';

export interface ValueType<T> {
  /** Stands for the value in `--help`. */
  readonly placeholder: string;
  /** Completes the sentence "expected ...". */
  readonly expected: string;
  /** How the value is written in a YAML or JSON file. */
  readonly shape: 'string' | 'number' | 'boolean' | 'list' | 'map';
  /** What the flag means on its own. Such a flag takes a value only after `=`. */
  readonly implied?: string;
  readonly choices?: readonly string[];
  /** Undefined if the text is wrong. `earlier` is the value so far of a repeated flag. */
  parse(text: string, earlier?: T): T | undefined;
  format(value: T): string;
}

export function text(placeholder: string): ValueType<string> {
  return { placeholder, expected: 'text', shape: 'string', parse: String, format: String };
}

export function path(placeholder: 'DIR' | 'FILE' | 'PATH'): ValueType<string> {
  return { ...text(placeholder), expected: 'a path', parse: (given) => given || undefined };
}

export const boolean: ValueType<boolean> = {
  placeholder: '',
  expected: 'true or false',
  shape: 'boolean',
  implied: 'true',
  parse(given) {
    if (/^(1|t|T|true|True|TRUE)$/.test(given)) return true;
    return /^(0|f|F|false|False|FALSE)$/.test(given) ? false : undefined;
  },
  format: String,
};

export function oneOf<const T extends string>(...choices: T[]): ValueType<T> {
  return {
    placeholder: choices.join('|'),
    expected: `one of ${choices.join(', ')}`,
    shape: 'string',
    choices,
    parse: (given) => choices.find((choice) => choice === given),
    format: String,
  };
}

/** Go's syntax, in which `0x10` is hexadecimal and `010` is octal. */
export function integer(min: number, max = 2 ** 31 - 1): ValueType<number> {
  return {
    placeholder: 'N',
    expected: `a whole number from ${min} to ${max}`,
    shape: 'number',
    parse(given) {
      const [, sign, digits = 'NaN'] = /^([-+]?)(0[xob][\da-f]+|\d+)$/i.exec(given) ?? [];
      const magnitude = Number(digits.replace(/^0(?=\d)/, '0o'));
      const value = sign === '-' ? 0 - magnitude : magnitude;
      return value >= min && value <= max ? value : undefined;
    },
    format: String,
  };
}

export const decimal: ValueType<number> = {
  placeholder: 'N',
  expected: 'a number',
  shape: 'number',
  parse: (given) => (given.trim() && Number.isFinite(Number(given)) ? Number(given) : undefined),
  format: String,
};

/** In milliseconds. */
export const duration: ValueType<number> = {
  placeholder: 'DURATION',
  expected: 'a duration that is not negative, such as 30s or 1h30m',
  shape: 'string',
  parse(given) {
    const ms = parseDuration(given);
    return ms !== undefined && ms >= 0 ? ms : undefined;
  },
  format: formatDuration,
};

/** In milliseconds. */
export const period: ValueType<number> = {
  ...duration,
  expected: 'a duration above zero, such as 30s or 1h30m',
  parse: (given) => duration.parse(given) || undefined,
};

export const ipAddress: ValueType<Address> = {
  placeholder: 'IP',
  expected: 'an IP address',
  shape: 'string',
  parse: parseAddress,
  format: String,
};

export const cidr: ValueType<Cidr> = {
  placeholder: 'CIDR',
  expected: 'a CIDR such as 10.244.0.0/16',
  shape: 'string',
  parse: parseCidr,
  format: formatCidr,
};

/** Items are split at commas and may be quoted; a repeated flag adds to the list. */
export function listOf<T>(item: ValueType<T>): ValueType<readonly T[]> {
  return {
    placeholder: `${item.placeholder},...`,
    expected: `a list, each item ${item.expected}`,
    shape: 'list',
    parse(given, earlier = []) {
      const parts = given === '' ? [] : given.split(',');
      const items = parts.map((part) => item.parse(part.trim().replace(/^"(.*)"$/, '$1')));
      return items.every((one) => one !== undefined) ? [...earlier, ...items] : undefined;
    },
    format: (items) => items.map((one) => item.format(one)).join(','),
  };
}

/** Also accepts the empty string, as null. */
export function orEmpty<T>(type: ValueType<T>): ValueType<T | null> {
  return {
    ...type,
    parse: (given) => (given === '' ? null : type.parse(given)),
    format: (value) => (value === null ? '' : type.format(value)),
  };
}
