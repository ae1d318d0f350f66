// Finds and deletes UDP conntrack entries.
import { closeSync } from 'node:fs';
import { type Family, PROTOCOL_NUMBERS } from '../../net/address.ts';
import { addon } from '../bpf/addon.ts';
import { deleteEntry, type FoundEntry, parseEntry } from './conntrack.ts';
import { AF_INET, AF_INET6, attribute, nested, NETLINK_NETFILTER } from './message.ts';
import { attributesOf, list } from './nfnetlink.ts';

const IPCTNL_MSG_CT_GET = 0x101;
const CTA = { TUPLE_ORIG: 1, FILTER: 25 };
const CTA_TUPLE_PROTO = 2;
const CTA_PROTO = { NUM: 1, DST_PORT: 3 };
const CTA_FILTER_ORIG_FLAGS = 1;
const FILTER_BY_PROTOCOL = 1 << 3;
const ENTRIES_PER_PAGE = 2048;

/** Those whose first packet went to one of `ports`, a page at a time. */
export async function* listUdpEntries(
  family: Family,
  ports: ReadonlySet<number>,
): AsyncGenerator<FoundEntry[]> {
  const udp = nested(CTA_TUPLE_PROTO, attribute(CTA_PROTO.NUM, Buffer.of(PROTOCOL_NUMBERS.UDP)));
  const payloads = await list(
    IPCTNL_MSG_CT_GET,
    family === 'IPv4' ? AF_INET : AF_INET6,
    nested(CTA.TUPLE_ORIG, udp),
    nested(CTA.FILTER, attribute(CTA_FILTER_ORIG_FLAGS, FILTER_BY_PROTOCOL)),
  );
  const isWanted = (payload: Buffer): boolean => {
    const tuple = attributesOf(payload).nested(CTA.TUPLE_ORIG);
    return ports.has(tuple.nested(CTA_TUPLE_PROTO).bigEndian(CTA_PROTO.DST_PORT) ?? 0);
  };
  for (let start = 0; start < payloads.length; start += ENTRIES_PER_PAGE) {
    const page = payloads.slice(start, start + ENTRIES_PER_PAGE);
    yield page.filter(isWanted).map((payload) => parseEntry(payload, 'UDP'));
  }
}

/**
 * An entry that has gone or been replaced meanwhile is passed over. Its id cannot tell: that is a hash
 * of its place in memory and its original tuple, which a replacement often shares. The reply tuple can.
 */
export function deleteEntries(entries: readonly FoundEntry[]): void {
  if (entries.length === 0) return;
  const { fd } = addon.netlinkOpen(NETLINK_NETFILTER);
  try {
    const requests = entries.map(({ reply, id }) => deleteEntry(reply, { id }));
    addon.netlinkExchange(fd, Buffer.concat(requests));
  } finally {
    closeSync(fd);
  }
}
