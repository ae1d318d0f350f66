// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// The short cut's next hop. A busy flow looks up its route and neighbour ten times a second.
#pragma once

#include "../packet/packet.h"
#include "../route.h"
#include "table.h"

enum hop_status {
  HOP_KNOWN,
  // Only `ifindex` is known: the packet must be handed to the neighbour subsystem.
  HOP_NEEDS_NEIGHBOUR,
  // `length` is the MTU.
  HOP_TOO_BIG,
  HOP_NONE,
};

// The kernel checks that a neighbour is still there only when it sends to it, which the short cut
// bypasses. So about one packet a second for each next hop goes the long way.
enum { NEIGHBOUR_BUCKETS = 1021 };
MAP(neighbour_uses, ARRAY, __u32, struct moment, NEIGHBOUR_BUCKETS, 0);

// XDP cannot hand a packet over, so it leaves the turn for tc to take.
INLINE bool is_neighbours_turn(const __u8 *address, bool take) {
  __u32 low_bytes = address[3] << 16 | address[4] << 8 | address[5];
  struct moment *last_use = array_element(&neighbour_uses, low_bytes % NEIGHBOUR_BUCKETS);
  if (!last_use || !older_than(last_use->at, SECOND))
    return false;
  if (take)
    last_use->at = now();
  return true;
}

INLINE bool hop_is_good_for(const struct hop *hop, __u32 length) { return length <= hop->length; }

SUBPROGRAM int remember_hop(const struct tuple *tuple, struct hop *hop) {
  if (!tuple || !hop)
    return 0;
  const struct device *device = find_device(hop->ifindex);
  hop->takes_xdp = device && (device->flags & DEVICE_XDP);
  struct tuple key = *tuple;
  struct flow *entry = bpf_map_lookup_elem(&flows, &key);
  if (entry)
    entry->hop = *hop;
  return 0;
}

// Fills in `translation.hop` afresh, for a packet of `length` bytes.
INLINE enum hop_status look_up_hop(void *context, const struct packet *packet,
                                   struct translation *translation, __u32 length, bool is_tc) {
  struct bpf_fib_lookup route;
  long result = find_route(context, &route, &translation->to, translation->ifindex, length);
  struct hop *hop = &translation->hop;
  if (result == BPF_FIB_LKUP_RET_FRAG_NEEDED) {
    hop->length = route.mtu_result;
    return HOP_TOO_BIG;
  }
  if (!leads_somewhere(result))
    return HOP_NONE;
  hop->ifindex = route.ifindex;
  if (result == BPF_FIB_LKUP_RET_NO_NEIGH || is_neighbours_turn(route.dmac, is_tc))
    return HOP_NEEDS_NEIGHBOUR;

  hop->looked_up = now();
  hop->length = length;
  __builtin_memcpy(hop->link_addresses, route.dmac, ETH_ALEN);
  __builtin_memcpy(hop->link_addresses + ETH_ALEN, route.smac, ETH_ALEN);
  remember_hop(&packet->tuple, hop);
  return HOP_KNOWN;
}

INLINE bool address_to_hop(struct frame frame, const struct hop *hop) {
  word32 *link_header = bytes_at(frame, 0, ETH_HLEN);
  if (!link_header)
    return false;
  for (__u32 i = 0; i < sizeof(hop->link_addresses) / sizeof(word32); i++)
    link_header[i] = ((const word32 *)hop->link_addresses)[i];
  return true;
}
