// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// A quick exit for the commonest packets that have no flow at this hook, and can start none: a TCP
// segment in mid-stream, and whatever the node has forwarded. Anything in
// doubt goes on to the full parser.
#pragma once

#include "../packet/headers.h"
#include "../packet/packet.h"
#include "reclaim.h"
#include "unknown.h"

INLINE bool is_unrelated_between(struct __sk_buff *skb, __u32 l4, __u8 protocol,
                                 const struct address *source, const struct address *destination,
                                 enum side side) {
  if ((protocol != PROTOCOL_TCP && protocol != PROTOCOL_UDP) ||
      may_have_flows(source, destination, side))
    return false;
  // It was matched at ingress, and only its answers could be taken for a flow's.
  if (side == SIDE_EGRESS && skb->ingress_ifindex > LOOPBACK_IFINDEX &&
      !(options.has_bpf_nat && may_have_flows(destination, source, SIDE_INGRESS)))
    return true;
  const struct tcphdr *tcp = HEADER_AT(FRAME_OF(skb), l4, struct tcphdr);
  return protocol == PROTOCOL_TCP && tcp && tcp->ack &&
         (side == SIDE_EGRESS || !options.has_bpf_nat ||
          is_known_non_frontend(destination, tcp->dest));
}

INLINE bool is_unrelated_ipv4(struct __sk_buff *skb, __u32 l3, enum side side) {
  const struct iphdr *ip = HEADER_AT(FRAME_OF(skb), l3, struct iphdr);
  if (!ip || (ip->frag_off & bpf_htons(IPV4_MORE_FRAGMENTS | IPV4_FRAGMENT_OFFSET)))
    return false;
  struct address source = from_ipv4(ip->saddr), destination = from_ipv4(ip->daddr);
  return is_unrelated_between(skb, l3 + ip->ihl * 4, ip->protocol, &source, &destination, side);
}

INLINE bool is_unrelated_ipv6(struct __sk_buff *skb, __u32 l3, enum side side) {
  const struct ipv6hdr *ip = HEADER_AT(FRAME_OF(skb), l3, struct ipv6hdr);
  return ip && is_unrelated_between(skb, l3 + sizeof(*ip), ip->nexthdr, (const void *)&ip->saddr,
                                    (const void *)&ip->daddr, side);
}

INLINE bool is_unrelated(struct __sk_buff *skb, __u32 l3, enum side side) {
  // Loopback's egress also meets keys of the other side: see follow_on_device.
  if (side == SIDE_EGRESS && skb->ifindex == LOOPBACK_IFINDEX)
    return false;
  if (options.has_bpf_nat && side == SIDE_EGRESS && is_newly_masqueraded(skb))
    return false;
  return skb->protocol == bpf_htons(ETH_P_IP) ? is_unrelated_ipv4(skb, l3, side)
                                              : is_unrelated_ipv6(skb, l3, side);
}
