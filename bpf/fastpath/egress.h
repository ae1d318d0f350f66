// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// What a CPU's egress hook knows about the packets that are about to reach it.
#pragma once

#include "label.h"
#include "segment.h"

// A bridge that floods, or a VXLAN device with several peers for one address, sends copies before
// the packet itself. They have no label, so they are recognised by the sample's length.
struct copy_watch {
  __u32 length;
  // Where the last unlabelled packet of that length went, and its Ethernet addresses.
  __u32 ifindex;
  __u32 link_addresses[3];
};

struct egress_state {
  // The packet that was redirected last. Nothing else runs on this CPU before it arrives.
  __u32 replayed_id;
  __u32 replayed_length;
  // That of the last sample.
  __u32 serial;
  struct copy_watch flow;
  struct copy_watch tunnel;
};

MAP(egress_states, PERCPU_ARRAY, __u32, struct egress_state, 1, 0);

INLINE struct egress_state *get_egress_state(void) { return array_element(&egress_states, 0); }

// Sends a packet that our egress hook must leave alone. Returns a tc action.
INLINE int redirect_replayed(struct __sk_buff *skb, __u32 ifindex, enum bypass_flags exits) {
  struct egress_state *state = get_egress_state();
  if (state) {
    state->replayed_id = id_of(skb);
    state->replayed_length = skb->len - (exits & BYPASS_TO_RAW ? ETH_HLEN : 0);
  }
  return (int)(exits & BYPASS_TO_ROUTED ? bpf_redirect_neigh(ifindex, NULL, 0, 0)
                                        : bpf_redirect(ifindex, 0));
}

INLINE void watch_for_copies(struct copy_watch *watch, __u32 length) {
  watch->length = length;
  watch->ifindex = 0;
}

INLINE void record_copy(struct __sk_buff *skb, struct copy_watch *watch) {
  if (skb->len == watch->length && read_link_addresses(FRAME_OF(skb), 0, watch->link_addresses))
    watch->ifindex = skb->ifindex;
}

INLINE __u32 take_egress_label(struct __sk_buff *skb) {
  struct egress_state *state = get_egress_state();
  if (!state)
    return LABEL_NONE;
  if (state->replayed_length) {
    bool is_replayed = state->replayed_id == id_of(skb) && state->replayed_length == skb->len;
    state->replayed_length = 0;
    if (is_replayed)
      return LABEL_REPLAYED;
  }
  __u32 label = take_label(skb);
  if (!label) {
    record_copy(skb, &state->flow);
    record_copy(skb, &state->tunnel);
  }
  return label;
}
