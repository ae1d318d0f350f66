// Makes conntrack entries liberal when the programs ask, so that their packets may be skipped.
import { closeSync } from 'node:fs';
import { addon, type Stop } from '../bpf/addon.ts';
import type { BpfMap } from '../bpf/map.ts';
import { tupleCodec } from '../maps/layout.gen.ts';
import { makeLiberal } from '../netlink/conntrack.ts';
import { NETLINK_NETFILTER } from '../netlink/message.ts';

const REQUESTS_AT_ONCE = 512;

/** A request that fails needs no answer: the programs look at the entry, and ask again. */
export function answerLiberalRequests(ring: BpfMap, failed: (error: unknown) => void): Stop {
  const { fd } = addon.netlinkOpen(NETLINK_NETFILTER);
  const stop = addon.ringWatch(ring.fd, (records) => {
    const messages = [];
    for (let at = 0; at < records.length; at += tupleCodec.size) {
      const { source, sourcePort, destination, destinationPort } = tupleCodec.read(records, at);
      messages.push(
        makeLiberal({
          protocol: 'TCP',
          source: { address: source, port: sourcePort },
          destination: { address: destination, port: destinationPort },
        }),
      );
    }
    try {
      while (isOpen && messages.length > 0) {
        addon.netlinkExchange(fd, Buffer.concat(messages.splice(0, REQUESTS_AT_ONCE)));
      }
    } catch (error) {
      failed(error);
    }
  });
  let isOpen = true;
  return () => {
    isOpen = false;
    stop();
    closeSync(fd);
  };
}
