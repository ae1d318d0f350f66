// Connections as conntrack confirms them.
import { type Protocol, PROTOCOL_NUMBERS } from '../../net/address.ts';
import { addon, type Stop } from '../bpf/addon.ts';
import { type FoundEntry, parseEntry } from './conntrack.ts';
import { messagesIn, NETLINK_NETFILTER } from './message.ts';
import { attributesOf } from './nfnetlink.ts';

const NFNLGRP_CONNTRACK_NEW = 1 << 0;
const [CTA_TUPLE_ORIG, CTA_TUPLE_PROTO, CTA_PROTO_NUM] = [1, 2, 1];
const PROTOCOLS = Object.keys(PROTOCOL_NUMBERS) as Protocol[];

/** Each is decoded only if the caller goes on to it. Events that overflow the queue are lost. */
export function watchNewConnections(take: (entries: Iterable<FoundEntry>) => void): Stop {
  return addon.netlinkWatch(NETLINK_NETFILTER, NFNLGRP_CONNTRACK_NEW, (events) => {
    if (events) take(entriesIn(events));
  });
}

function* entriesIn(events: Buffer): Generator<FoundEntry> {
  for (const { payload } of messagesIn(events)) {
    const tuple = attributesOf(payload).nested(CTA_TUPLE_ORIG);
    const number = tuple.nested(CTA_TUPLE_PROTO).bigEndian(CTA_PROTO_NUM);
    const protocol = PROTOCOLS.find((each) => PROTOCOL_NUMBERS[each] === number);
    if (protocol) yield parseEntry(payload, protocol);
  }
}
