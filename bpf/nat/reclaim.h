// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// Takes back a packet that netfilter has translated by mistake. Only a flow's conntrack entry keeps
// the NAT rules off it, and there are two ways to lose that:
//
// - A kube-proxy that starts deletes the entry of a UDP flow of the node's own, since it leads to
// no
//   endpoint. Its rules then send the next datagram to a backend of their own choice.
// - After a flush of conntrack, a reply that comes before the next request looks like the backend's
//   own connection, and the CNI masquerades it.
#pragma once

#include <bpf/bpf_core_read.h>

#include "../flow/draft.h"
#include "../netfilter/conntrack.h"
#include "follow.h"

struct sk_buff___nat {
  unsigned long _nfct;
} __attribute__((preserve_access_index));

// Whether netfilter has given a forwarded packet a new entry, and another source.
SUBPROGRAM int is_newly_masqueraded(struct __sk_buff *skb) {
  enum { INFO_BITS = 7, IP_CT_NEW = 2 };
  const struct sk_buff___nat *own = (void *)skb;
  if (options.is_locked_down || !options.has_conntrack || !skb->ingress_ifindex)
    return false;
  unsigned long tracked = BPF_CORE_READ(own, _nfct);
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  const struct nf_conn *entry = (void *)(tracked - IP_CT_NEW);
  return (tracked & INFO_BITS) == IP_CT_NEW &&
         (BPF_CORE_READ(entry, status) & CONNTRACK_STATUS_SNAT);
}

// For a packet that is leaving and has no flow. If netfilter has taken it from one, this returns
// true and leaves the tuple that it had before in the scratch, as the client's.
SUBPROGRAM int was_taken_from_flow(struct __sk_buff *skb, const struct packet *packet) {
  struct flow_scratch *scratch = get_flow_scratch();
  if (!packet || !scratch)
    return false;
  const struct conntrack_entry *entry = &scratch->entry;
  struct tuple *before = &scratch->client;
  set_reply(&scratch->key, &packet->tuple, SIDE_INGRESS);
  if (!read_conntrack(skb, &scratch->key, &scratch->entry) || !entry->is_reply ||
      entry->is_translated == (skb->ingress_ifindex != 0))
    return false;

  *before = packet->tuple;
  set_source(before, &entry->client.address, entry->client.port);
  set_destination(before, &entry->frontend.address, entry->frontend.port);
  import_if_needed(before);
  flow_ref ref = find_key(before);
  struct flow *flow = flow_of(ref);
  if (!flow || (flow->flags & FLOW_NETFILTER))
    return false;
  if (!entry->is_translated)
    return role_of(ref) == ROLE_INNER_REPLY;
  // A hand-back writes an entry that translates just as the flow does. That one must stay.
  return role_of(ref) == ROLE_CLIENT && (flow->flags & FLOW_FROM_NODE) &&
         !has_key(flow, ROLE_WIRE_REPLY, &scratch->key) && !lost_its_backend(flow);
}

// The next packet in the other direction then makes an entry that the NAT rules leave alone.
SUBPROGRAM int delete_rival_entries(struct __sk_buff *skb) {
  struct flow_scratch *scratch = get_flow_scratch();
  if (!scratch)
    return 0;
  delete_conntrack(skb, &scratch->client);
  // A packet that clashed with the rival entry has made one with another port.
  set_reply(&scratch->key, &scratch->client, SIDE_INGRESS);
  delete_conntrack(skb, &scratch->key);
  return 0;
}

// Returns whether the packet is now translated as its flow says.
SUBPROGRAM int reclaim_packet(struct __sk_buff *skb, struct packet *packet,
                              struct translation *translation) {
  struct flow_scratch *scratch = get_flow_scratch();
  if (!packet || !scratch || !was_taken_from_flow(skb, packet))
    return false;
  delete_rival_entries(skb);
  scratch->other_key = packet->tuple;
  packet->tuple = scratch->client;
  enum following result = follow_flow(packet, translation, JUST_OPENED);
  packet->tuple = scratch->other_key;
  return result == FOLLOW_TRANSLATED;
}
