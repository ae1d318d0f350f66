// The framing of netlink messages and their attributes. Names and numbers are the kernel's.
import { getSystemErrorMap } from 'node:util';
import { type Address, addressBytes, familyOf, readAddress } from '../../net/address.ts';
import { encode, s32, u16, u32 } from '../maps/codec.ts';

export const NETLINK_ROUTE = 0;
export const NETLINK_XFRM = 6;
export const NETLINK_NETFILTER = 12;

export const AF_INET = 2;
export const AF_INET6 = 10;

export const NLM_F_REQUEST = 0x1;
export const NLM_F_ACK = 0x4;
export const NLM_F_REPLACE = 0x100;
export const NLM_F_EXCL = 0x200;
export const NLM_F_CREATE = 0x400;
export const NLM_F_DUMP = 0x300;
const NLM_F_DUMP_INTR = 0x10;
const NLMSG_ERROR = 2;
const NLMSG_DONE = 3;
const NLMSGERR_ATTR_MSG = 1;
export const NLA_F_NESTED = 0x8000;
export const NLA_TYPE_MASK = 0x3fff;
export const NFGENMSG_BYTES = 4;
const HEADER_BYTES = 16;
const ATTRIBUTE_HEADER_BYTES = 4;
const BLANK_ATTRIBUTE_HEADER = Buffer.alloc(ATTRIBUTE_HEADER_BYTES);

const align = (length: number): number => (length + 3) & ~3;

export function message(type: number, flags: number, parts: readonly Buffer[]): Buffer {
  const bytes = Buffer.concat([Buffer.alloc(HEADER_BYTES), ...parts]);
  u32.write(bytes.length, bytes, 0);
  u16.write(type, bytes, 4);
  u16.write(flags, bytes, 6);
  return bytes;
}

/** A number is 32 bits wide, and a list is nested attributes. */
export function attribute(type: number, value: number | string | Buffer | Buffer[]): Buffer {
  const parts = Array.isArray(value) ? value : [payloadOf(value)];
  const length = parts.reduce((sum, part) => sum + part.length, ATTRIBUTE_HEADER_BYTES);
  const bytes = Buffer.concat([BLANK_ATTRIBUTE_HEADER, ...parts], align(length));
  u16.write(length, bytes, 0);
  u16.write(type, bytes, 2);
  return bytes;
}

/** Netfilter insists on the flag that marks nested attributes. */
export function nested(type: number, ...attributes: Buffer[]): Buffer {
  return attribute(type | NLA_F_NESTED, attributes);
}

function payloadOf(value: number | string | Buffer): Buffer {
  if (typeof value === 'number') return encode(u32, value);
  return typeof value === 'string' ? Buffer.from(`${value}\0`) : value;
}

export function addressAttribute(type: number, address: Address): Buffer {
  return attribute(type, addressBytes(address).subarray(familyOf(address) === 'IPv4' ? -4 : 0));
}

export class Attributes {
  readonly #bytes: Buffer;

  constructor(bytes: Buffer, offset = 0) {
    this.#bytes = bytes.subarray(offset);
  }

  bytes(type: number): Buffer | undefined {
    for (const [each, payload] of this) if (each === type) return payload;
    return undefined;
  }

  *[Symbol.iterator](): Generator<[type: number, payload: Buffer]> {
    const bytes = this.#bytes;
    for (let at = 0; at + ATTRIBUTE_HEADER_BYTES <= bytes.length;) {
      const length = Math.max(u16.read(bytes, at), ATTRIBUTE_HEADER_BYTES);
      const type = u16.read(bytes, at + 2) & NLA_TYPE_MASK;
      yield [type, bytes.subarray(at + ATTRIBUTE_HEADER_BYTES, at + length)];
      at += align(length);
    }
  }

  /** The elements of a list, each of which is nested attributes. */
  list(type: number): Attributes[] {
    return [...this.nested(type)].map(([, payload]) => new Attributes(payload));
  }

  /** Netfilter's numbers are big-endian. */
  bigEndian(type: number): number | undefined {
    const bytes = this.bytes(type);
    return bytes?.readUIntBE(0, bytes.length);
  }

  integer(type: number): number | undefined {
    const bytes = this.bytes(type);
    return bytes && s32.read(bytes, 0);
  }

  text(type: number): string | undefined {
    return this.bytes(type)?.toString().split('\0', 1)[0];
  }

  address(type: number): Address | undefined {
    const bytes = this.bytes(type);
    return bytes && (bytes.length === 4 ? bytes.join('.') : readAddress(bytes));
  }

  /** Empty if the attribute is missing. */
  nested(type: number): Attributes {
    return new Attributes(this.bytes(type) ?? Buffer.alloc(0));
  }
}

export interface Message {
  readonly type: number;
  readonly flags: number;
  /** In an event, the socket whose request caused it. */
  readonly portId: number;
  readonly payload: Buffer;
}

export function* messagesIn(bytes: Buffer): Generator<Message> {
  for (let at = 0; at < bytes.length;) {
    const length = Math.max(u32.read(bytes, at), HEADER_BYTES);
    yield {
      type: u16.read(bytes, at + 4),
      flags: u16.read(bytes, at + 6),
      portId: u32.read(bytes, at + 12),
      payload: bytes.subarray(at + HEADER_BYTES, at + length),
    };
    at += align(length);
  }
}

export interface Answer {
  /** Each message without its netlink header. */
  readonly payloads: Buffer[];
  /** The kernel's list changed while it was being dumped, so something may be missing. */
  interrupted: boolean;
}

/** Throws if the kernel refused, with the errno's name as `code` and the kernel's own words. */
export function parseAnswer(bytes: Buffer): Answer {
  const answer = { payloads: [], interrupted: false };
  for (const each of messagesIn(bytes)) addToAnswer(answer, each);
  return answer;
}

export function addToAnswer(answer: Answer, { type, flags, payload }: Message): void {
  answer.interrupted ||= (flags & NLM_F_DUMP_INTR) !== 0;
  if (type === NLMSG_ERROR) checkStatus(payload, 4 + HEADER_BYTES);
  else if (type === NLMSG_DONE) checkStatus(payload, 4);
  else answer.payloads.push(payload);
}

function checkStatus(payload: Buffer, attributesAt: number): void {
  const status = s32.read(payload, 0);
  if (status >= 0) return;
  const [code, description] = getSystemErrorMap().get(status) ?? ['UNKNOWN', `error ${-status}`];
  const explanation = new Attributes(payload, attributesAt).text(NLMSGERR_ATTR_MSG);
  throw Object.assign(new Error(explanation ?? description), { code });
}
