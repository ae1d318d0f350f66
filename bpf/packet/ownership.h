// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// Whose packet it is. A tc hook also sees packets that the node's netfilter never would: frames
// that only cross a bridge, and those of macvlan devices in other namespaces.
#pragma once

#include <linux/if_packet.h>

#include "../route.h"
#include "checksum.h"

INLINE bool is_node_mac(struct __sk_buff *skb, __u32 offset) {
  struct mac_key mac = {};
  return !bpf_skb_load_bytes(skb, offset, &mac, sizeof(mac)) && bpf_map_lookup_elem(&macs, &mac);
}

// A frame for a bridge or a macvlan device is another host's to the device beneath.
SUBPROGRAM int is_for_this_node(struct __sk_buff *skb) {
  return skb->pkt_type == PACKET_HOST ||
         (skb->pkt_type == PACKET_OTHERHOST &&
          is_node_mac(skb, __builtin_offsetof(struct ethhdr, h_dest)));
}

SUBPROGRAM int is_sent_by_node(struct __sk_buff *skb) {
  return is_node_mac(skb, __builtin_offsetof(struct ethhdr, h_source));
}

// For a packet at egress that no device has received. The routes know of addresses that the agent
// has not listed, but give the same answer for a local address as for an unreachable one.
SUBPROGRAM int is_from_this_node(struct __sk_buff *skb, const struct packet *packet) {
  if (!packet)
    return false;
  const struct address *source = &packet->tuple.source;
  if (!packet->l3 || skb->ifindex == LOOPBACK_IFINDEX || is_node_address(source))
    return true;
  struct tuple back = {.source = unspecified_like(source), .destination = *source};
  return is_sent_by_node(skb) && !device_towards(skb, &back, ANY_MTU_FITS);
}

// The stack would drop these, but only after the hook has run.
INLINE bool is_well_formed(struct __sk_buff *skb, const struct packet *packet) {
  const struct address *source = &packet->tuple.source;
  if (packet->tuple.side == SIDE_EGRESS)
    return true;
  return !is_unspecified(source) && !is_multicast(source) && !is_loopback(source) &&
         ip_header_is_intact(skb, packet);
}
