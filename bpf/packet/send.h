// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// The ways in which a tc program sends a packet somewhere other than where it was going.
#pragma once

#include <linux/if_packet.h>
#include <linux/pkt_cls.h>

#include "../report.h"
#include "../route.h"
#include "icmp.h"
#include "reset.h"
#include "rewrite.h"

// Hands the packet to the next tc program, and then to the stack.
#define TC_NEXT TC_ACT_UNSPEC

// A redirected packet meets our egress hook on its way out. This value in `tc_index` tells that
// hook that the packet is finished; `mark` belongs to the CNI. Our hooks run first on a device, and
// clear it. The low byte, where Cilium keeps its flags, is never touched.
enum { FINISHED = 0x4800, FOR_THE_NODE = 0x4900, RELAYED_HERE = 0x4a00 };

INLINE int drop(enum outcome reason, const struct packet *packet) {
  report(reason, &packet->tuple, 0, NULL);
  return TC_ACT_SHOT;
}

// A redirect needs an Ethernet header, even from a device that has none.
INLINE bool write_ethernet(struct __sk_buff *skb, const struct packet *packet, const __u8 *source,
                           const __u8 *destination) {
  if (!packet->l3 && bpf_skb_change_head(skb, ETH_HLEN, 0))
    return false;
  struct ethhdr *ethernet = HEADER_AT(FRAME_OF(skb), 0, struct ethhdr);
  if (!ethernet)
    return false;
  __builtin_memcpy(ethernet->h_source, source, ETH_ALEN);
  __builtin_memcpy(ethernet->h_dest, destination, ETH_ALEN);
  ethernet->h_proto = skb->protocol;
  return true;
}

INLINE bool blank_ethernet(struct __sk_buff *skb, const struct packet *packet) {
  const __u8 nobody[ETH_ALEN] = {};
  if (skb->vlan_present && bpf_skb_vlan_pop(skb))
    return false;
  return write_ethernet(skb, packet, nobody, nobody) && !bpf_skb_change_type(skb, PACKET_HOST);
}

// The kernel routes the packet and resolves the next hop. Sent to loopback this way, it is
// delivered like the node's own traffic, with no reverse-path check.
SUBPROGRAM int send_through(struct __sk_buff *skb, const struct packet *packet, __u32 ifindex) {
  if (!packet)
    return TC_ACT_SHOT;
  if (!blank_ethernet(skb, packet))
    return drop(OUTCOME_DROP_REWRITE_FAILED, packet);
  skb->tc_index = FINISHED;
  return (int)bpf_redirect_neigh(ifindex, NULL, 0, 0);
}

// Arriving on loopback without its old route, the packet is routed and filtered afresh.
INLINE int send_to_be_rerouted(struct __sk_buff *skb, const struct packet *packet) {
  if (!blank_ethernet(skb, packet))
    return drop(OUTCOME_DROP_REWRITE_FAILED, packet);
  return (int)bpf_redirect(LOOPBACK_IFINDEX, BPF_F_INGRESS);
}

// At egress the packet still has its old tuple's conntrack entry, whose NAT would be applied to the
// new tuple. A redirect to ingress drops the entry; hooks/loopback.h then delivers the packet.
INLINE int send_to_node(struct __sk_buff *skb, const struct packet *packet) {
  if (packet->tuple.side == SIDE_INGRESS)
    return send_through(skb, packet, LOOPBACK_IFINDEX);
  skb->tc_index = FOR_THE_NODE;
  return send_to_be_rerouted(skb, packet);
}

// Sends back the answer that a packet has been turned into.
INLINE int send_back(struct __sk_buff *skb, const struct packet *packet) {
  if (packet->tuple.side == SIDE_EGRESS)
    return send_to_node(skb, packet);
  if (packet->l3) {
    struct ethhdr came = {};
    if (bpf_skb_load_bytes(skb, 0, &came, sizeof(came)) ||
        !write_ethernet(skb, packet, came.h_dest, came.h_source))
      return TC_ACT_SHOT;
  }
  skb->tc_index = FINISHED;
  return (int)bpf_redirect(skb->ifindex, 0);
}

// Answers the packet's sender with an ICMP error: see become_icmp_error.
SUBPROGRAM int send_error(struct __sk_buff *skb, const struct packet *packet, __u32 mtu) {
  return packet && become_icmp_error(skb, packet, mtu) ? send_back(skb, packet) : TC_ACT_SHOT;
}

SUBPROGRAM int send_reset(struct __sk_buff *skb, const struct packet *packet) {
  return packet && become_reset(skb, packet) ? send_back(skb, packet) : TC_ACT_SHOT;
}

// Sends a packet that has been rewritten.
SUBPROGRAM int send_on(struct __sk_buff *skb, const struct packet *packet,
                       const struct translation *translation) {
  if (!packet || !translation)
    return TC_ACT_SHOT;
  switch (translation->exit) {
  case EXIT_NODE:
    return send_to_node(skb, packet);
  case EXIT_REROUTE:
    return send_to_be_rerouted(skb, packet);
  case EXIT_DIRECT: {
    int ifindex = (int)translation->ifindex ?: device_towards(skb, &translation->to, ANY_MTU_FITS);
    return ifindex > 0 ? send_through(skb, packet, ifindex) : drop(OUTCOME_DROP_NO_ROUTE, packet);
  }
  default:
    return TC_NEXT;
  }
}
