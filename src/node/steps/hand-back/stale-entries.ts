// Conntrack's sequence numbers fall behind when a connection is on the fast path. The programs make
// up for that only while they are attached: without them, conntrack would call segments invalid, cut
// the timeout and ignore a reset. Nothing can write those numbers, so the entry is replaced by a
// fresh one, which learns them from the next packets.
import type { Tables } from '../../../datapath/maps/table.ts';
import {
  createEntry,
  CTA,
  CTA_TUPLE,
  deleteEntry,
  getEntry,
  type NewEntry,
  parseEntry,
  Status,
  TcpState,
  type Tuple,
} from '../../../datapath/netlink/conntrack.ts';
import { listEntries, sendToConntrack } from '../../../datapath/netlink/conntrack-list.ts';
import type { Attributes } from '../../../datapath/netlink/message.ts';
import { attributesOf } from '../../../datapath/netlink/nfnetlink.ts';
import { FAMILIES } from '../../../net/address.ts';

const CTA_PROTOINFO_TCP = 1;
const CTA_TCP = { STATE: 1, FLAGS: [4, 5] };
const LIBERAL = 8;
/** IPS_SEQ_ADJUST, FIXED_TIMEOUT, HELPER and OFFLOAD. */
const SOMEONE_ELSES = (1 << 6) | Status.FIXED_TIMEOUT | (1 << 13) | (1 << 14);
const OPEN_STATES: readonly number[] = [TcpState.ESTABLISHED, TcpState.CLOSE_WAIT];

/** Call it once no lease is left, under `withoutTcpPickUp`. Returns the kernel's errors. */
export async function replaceStaleEntries(tables: Tables): Promise<string[]> {
  const hasLeased = (await tables.fast_buckets.dump()).some(({ value }) => value.hasStaleEntries);
  const own = new Set((await tables.addresses.dump()).map(({ key }) => key));
  const isOwn = ({ source: { address } }: Tuple): boolean =>
    own.has(address) || address.startsWith('127.') || address === '::1';
  // Nothing records which connections were young, and nearly all that the node forwards were.
  const mayBeStale = (payload: Buffer): boolean => {
    const { original, reply } = parseEntry(payload, 'TCP');
    return (
      isOpenOutsideZones(payload) &&
      (isLiberal(payload) || (hasLeased && !isOwn(original) && !isOwn(reply)))
    );
  };
  const status = { all: Status.ASSURED, none: SOMEONE_ELSES };
  const filters = FAMILIES.map((family) => ({ family, protocol: 'TCP' as const, status }));
  const errors = new Set<string>();
  for await (const payloads of listEntries(filters)) {
    for (const error of replace(payloads.filter(mayBeStale), mayBeStale)) errors.add(error);
  }
  return [...errors];
}

function replace(listed: readonly Buffer[], mayBeStale: (payload: Buffer) => boolean): string[] {
  // A connection may have closed since the dump, and its ports may be another's.
  const again = sendToConntrack(
    listed.map((payload) => getEntry(parseEntry(payload, 'TCP').reply)),
  );
  const requests = again.flatMap(({ payload }) => {
    if (!payload || !mayBeStale(payload)) return [];
    const { id, ...entry } = parseEntry(payload, 'TCP');
    const fresh: NewEntry = {
      ...entry,
      status: Status.SEEN_REPLY | Status.ASSURED,
      timeoutSeconds: attributesOf(payload).bigEndian(CTA.TIMEOUT) ?? 0,
    };
    return [deleteEntry(entry.reply, { id }), createEntry(fresh)];
  });
  return sendToConntrack(requests).flatMap(({ error }, at) => (error && at % 2 === 1 ? error : []));
}

function tcpOf(payload: Buffer): Attributes {
  return attributesOf(payload).nested(CTA.PROTOINFO).nested(CTA_PROTOINFO_TCP);
}

function isLiberal(payload: Buffer): boolean {
  return CTA_TCP.FLAGS.every((type) => (tcpOf(payload).bytes(type)?.[0] ?? 0) & LIBERAL);
}

function isOpenOutsideZones(payload: Buffer): boolean {
  const entry = attributesOf(payload);
  return (
    OPEN_STATES.includes(tcpOf(payload).bigEndian(CTA_TCP.STATE) ?? 0) &&
    !entry.bytes(CTA.ZONE) &&
    ![CTA.TUPLE_ORIG, CTA.TUPLE_REPLY].some((type) => entry.nested(type).bytes(CTA_TUPLE.ZONE))
  );
}
