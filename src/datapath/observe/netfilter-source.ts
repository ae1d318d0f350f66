import { hasErrno } from '../../errors.ts';
import type { Protocol } from '../../net/address.ts';
import { addon } from '../bpf/addon.ts';
import { getEntry, parseEntry } from '../netlink/conntrack.ts';
import { NETLINK_NETFILTER, parseAnswer } from '../netlink/message.ts';
import type { Conversation, Endpoint } from './conversation.ts';

/** The source that netfilter's SNAT gave a flow, which only conntrack knows. */
export async function netfilterSourceOf(flow: Conversation): Promise<Endpoint | undefined> {
  const protocol = flow.protocol as Protocol;
  const question = getEntry({ protocol, source: flow.client, destination: flow.frontend });
  try {
    const [payload] = parseAnswer(await addon.netlinkRequest(NETLINK_NETFILTER, question)).payloads;
    return payload && parseEntry(payload, protocol).reply.destination;
  } catch (error) {
    if (hasErrno(error, 'ENOENT', 'EPERM')) return undefined;
    throw error;
  }
}
