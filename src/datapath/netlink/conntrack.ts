// Reads and writes conntrack entries over ctnetlink, many in one system call.
import { type Address, familyOf, type Protocol, PROTOCOL_NUMBERS } from '../../net/address.ts';
import { be16, be32, encode } from '../maps/codec.ts';
import {
  addressAttribute,
  AF_INET,
  AF_INET6,
  attribute,
  Attributes,
  message,
  nested,
  NLM_F_CREATE,
  NLM_F_EXCL,
  NLM_F_REQUEST,
} from './message.ts';

const IPCTNL_MSG = { NEW: 0x100, GET: 0x101, DELETE: 0x102 };
const NFGENMSG_BYTES = 4;
const CTA = {
  TUPLE_ORIG: 1,
  TUPLE_REPLY: 2,
  STATUS: 3,
  PROTOINFO: 4,
  NAT_SRC: 6,
  TIMEOUT: 7,
  MARK: 8,
  ID: 12,
  NAT_DST: 13,
  ZONE: 18,
  LABELS: 22,
};
const CTA_TUPLE = { IP: 1, PROTO: 2, ZONE: 3 };
const CTA_IP = { IPv4: { SRC: 1, DST: 2 }, IPv6: { SRC: 3, DST: 4 } };
const CTA_PROTO = { NUM: 1, SRC_PORT: 2, DST_PORT: 3 };
const CTA_NAT = { IPv4: 1, PROTO: 3, IPv6: 4 };
const CTA_PROTONAT_PORT_MIN = 1;
const CTA_PROTOINFO = { TCP: 1, SCTP: 3 };
const CTA_TCP = {
  STATE: 1,
  WSCALE_ORIGINAL: 2,
  WSCALE_REPLY: 3,
  FLAGS_ORIGINAL: 4,
  FLAGS_REPLY: 5,
};
const CTA_SCTP = { STATE: 1, VTAG_ORIGINAL: 2, VTAG_REPLY: 3 };
const TCP_FLAG = { WINDOW_SCALE: 1, SACK: 2, CLOSE_INIT: 4, LIBERAL: 8, UNACKNOWLEDGED: 16 };
const LARGEST_WINDOW_SCALE = 14;
const SCTP_ESTABLISHED = 4;
const IPS_CONFIRMED = 1 << 3;

export const Status = { SEEN_REPLY: 1 << 1, ASSURED: 1 << 2, FIXED_TIMEOUT: 1 << 10 } as const;
export const TcpState = { ESTABLISHED: 3, CLOSE_WAIT: 5, TIME_WAIT: 7 } as const;

export interface Endpoint {
  readonly address: Address;
  readonly port: number;
}

export interface Tuple {
  readonly protocol: Protocol;
  readonly source: Endpoint;
  readonly destination: Endpoint;
}

/** An entry translates if `reply` is not the reverse of `original`. */
export interface Entry {
  readonly original: Tuple;
  readonly reply: Tuple;
  readonly status: number;
  readonly mark?: number | undefined;
  readonly labels?: Buffer | undefined;
  readonly tcpState?: number | undefined;
}

export interface FoundEntry extends Entry {
  readonly id: number;
}

export interface NewEntry extends Entry {
  readonly timeoutSeconds: number;
  /** The verification tag that the packets of each direction carry. */
  readonly sctpTags?: { readonly original: number; readonly reply: number } | undefined;
  /** Puts the reply tuple alone in this zone, where it matches no packet and clashes with nothing. */
  readonly replyZone?: number | undefined;
}

export function reverse({ protocol, source, destination }: Tuple): Tuple {
  return { protocol, source: destination, destination: source };
}

export function isSameEndpoint(a: Endpoint, b: Endpoint): boolean {
  return a.port === b.port && a.address === b.address;
}

export function isSameTuple(a: Tuple, b: Tuple): boolean {
  return isSameEndpoint(a.source, b.source) && isSameEndpoint(a.destination, b.destination);
}

/** Finds the entry that has this tuple in either direction. `parseEntry` reads the answer. */
export function getEntry(tuple: Tuple): Buffer {
  return request(IPCTNL_MSG.GET, 0, tuple, []);
}

/** Deletes the entry that has this tuple in either direction. */
export function deleteEntry(tuple: Tuple, only: { id?: number; zone?: number } = {}): Buffer {
  return request(IPCTNL_MSG.DELETE, 0, tuple, [
    ...(only.id === undefined ? [] : [number32(CTA.ID, only.id)]),
    ...(only.zone === undefined ? [] : [number16(CTA.ZONE, only.zone)]),
  ]);
}

/** Fails with EEXIST if either tuple is taken. */
export function createEntry(entry: NewEntry): Buffer {
  const { original, reply, mark, labels } = entry;
  return request(IPCTNL_MSG.NEW, NLM_F_CREATE | NLM_F_EXCL, original, [
    // The kernel derives the real reply tuple from the two translations. Both are always given,
    // since it would otherwise settle a clash by choosing another port.
    tupleAttribute(CTA.TUPLE_REPLY, reverse(original), entry.replyZone),
    natAttribute(CTA.NAT_DST, reply.source),
    natAttribute(CTA.NAT_SRC, reply.destination),
    number32(CTA.STATUS, entry.status | IPS_CONFIRMED),
    number32(CTA.TIMEOUT, entry.timeoutSeconds),
    ...(mark ? [number32(CTA.MARK, mark)] : []),
    ...(labels ? [attribute(CTA.LABELS, labels)] : []),
    ...protocolInfo(entry),
  ]);
}

/** Also forgets any unacknowledged data, for which conntrack cuts the timeout to five minutes. */
export function setTcpTimeout(tuple: Tuple, seconds: number): Buffer {
  const info = nested(CTA_PROTOINFO.TCP, ...tcpFlags(0, TCP_FLAG.UNACKNOWLEDGED));
  return request(IPCTNL_MSG.NEW, 0, tuple, [
    number32(CTA.TIMEOUT, seconds),
    nested(CTA.PROTOINFO, info),
  ]);
}

export function parseEntry(payload: Buffer, protocol: Protocol): FoundEntry {
  const attributes = new Attributes(payload, NFGENMSG_BYTES);
  return {
    original: parseTuple(attributes.nested(CTA.TUPLE_ORIG), protocol),
    reply: parseTuple(attributes.nested(CTA.TUPLE_REPLY), protocol),
    id: attributes.bigEndian(CTA.ID) ?? 0,
    status: attributes.bigEndian(CTA.STATUS) ?? 0,
    mark: attributes.bigEndian(CTA.MARK),
    labels: attributes.bytes(CTA.LABELS),
    tcpState: attributes.nested(CTA.PROTOINFO).nested(CTA_PROTOINFO.TCP).bigEndian(CTA_TCP.STATE),
  };
}

function parseTuple(tuple: Attributes, protocol: Protocol): Tuple {
  const [addresses, ports] = [tuple.nested(CTA_TUPLE.IP), tuple.nested(CTA_TUPLE.PROTO)];
  const endpoint = (end: 'SRC' | 'DST'): Endpoint => ({
    address: addresses.address(CTA_IP.IPv4[end]) ?? addresses.address(CTA_IP.IPv6[end]) ?? '::',
    port: ports.bigEndian(CTA_PROTO[`${end}_PORT`]) ?? 0,
  });
  return { protocol, source: endpoint('SRC'), destination: endpoint('DST') };
}

function request(type: number, flags: number, tuple: Tuple, attributes: Buffer[]): Buffer {
  const family = familyOf(tuple.source.address) === 'IPv4' ? AF_INET : AF_INET6;
  return message(type, NLM_F_REQUEST | flags, [
    Buffer.from([family, 0, 0, 0]),
    tupleAttribute(CTA.TUPLE_ORIG, tuple),
    ...attributes,
  ]);
}

function tupleAttribute(type: number, tuple: Tuple, zone?: number): Buffer {
  const { protocol, source, destination } = tuple;
  const { SRC, DST } = CTA_IP[familyOf(source.address)];
  return nested(
    type,
    nested(
      CTA_TUPLE.IP,
      addressAttribute(SRC, source.address),
      addressAttribute(DST, destination.address),
    ),
    nested(
      CTA_TUPLE.PROTO,
      number8(CTA_PROTO.NUM, PROTOCOL_NUMBERS[protocol]),
      number16(CTA_PROTO.SRC_PORT, source.port),
      number16(CTA_PROTO.DST_PORT, destination.port),
    ),
    ...(zone === undefined ? [] : [number16(CTA_TUPLE.ZONE, zone)]),
  );
}

function natAttribute(type: number, { address, port }: Endpoint): Buffer {
  return nested(
    type,
    addressAttribute(CTA_NAT[familyOf(address)], address),
    nested(CTA_NAT.PROTO, number16(CTA_PROTONAT_PORT_MIN, port)),
  );
}

function protocolInfo({ tcpState, sctpTags }: NewEntry): Buffer[] {
  if (sctpTags) {
    const info = nested(
      CTA_PROTOINFO.SCTP,
      number8(CTA_SCTP.STATE, SCTP_ESTABLISHED),
      number32(CTA_SCTP.VTAG_ORIGINAL, sctpTags.original),
      number32(CTA_SCTP.VTAG_REPLY, sctpTags.reply),
    );
    return [nested(CTA.PROTOINFO, info)];
  }
  if (tcpState === undefined) return [];
  // Conntrack missed the handshake, so it must not judge windows. With the largest scale it can
  // still follow the sequence numbers. CLOSE_INIT lets a new SYN replace a closing entry.
  const closing = tcpState === TcpState.ESTABLISHED ? 0 : TCP_FLAG.CLOSE_INIT;
  const flags = TCP_FLAG.LIBERAL | TCP_FLAG.SACK | TCP_FLAG.WINDOW_SCALE | closing;
  const info = nested(
    CTA_PROTOINFO.TCP,
    number8(CTA_TCP.STATE, tcpState),
    number8(CTA_TCP.WSCALE_ORIGINAL, LARGEST_WINDOW_SCALE),
    number8(CTA_TCP.WSCALE_REPLY, LARGEST_WINDOW_SCALE),
    ...tcpFlags(flags, flags),
  );
  return [nested(CTA.PROTOINFO, info)];
}

function tcpFlags(flags: number, mask: number): Buffer[] {
  const value = Buffer.from([flags, mask]);
  return [attribute(CTA_TCP.FLAGS_ORIGINAL, value), attribute(CTA_TCP.FLAGS_REPLY, value)];
}

const number8 = (type: number, value: number): Buffer => attribute(type, Buffer.from([value]));
const number16 = (type: number, value: number): Buffer => attribute(type, encode(be16, value));
const number32 = (type: number, value: number): Buffer => attribute(type, encode(be32, value));
