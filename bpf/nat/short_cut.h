// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// The short cut in tc. Conntrack has seen only the flow's first packet, and may call any later one
// invalid; so whatever the stack would have done for a packet is done here, short of fragmenting
// it.
#pragma once

#include "../packet/send.h"
#include "hop.h"

// Not a tc action: the packet is untouched, and must go through the stack after all.
enum { SHORT_CUT_DECLINED = -2 };

// The length of the packet, or of each of the segments that it will be cut into.
INLINE __u32 length_on_wire(const struct __sk_buff *skb, const struct packet *packet) {
  return skb->gso_size ? packet->payload - packet->l3 + skb->gso_size : packet->length;
}

SUBPROGRAM int look_up_skb_hop(struct __sk_buff *skb, const struct packet *packet,
                               struct translation *translation) {
  if (!packet || !translation)
    return HOP_NONE;
  return look_up_hop(skb, packet, translation, length_on_wire(skb, packet), true);
}

INLINE bool can_be_sent(enum hop_status status) {
  return status == HOP_KNOWN || status == HOP_NEEDS_NEIGHBOUR;
}

INLINE bool fits_short_cut(struct __sk_buff *skb, const struct packet *packet,
                           struct translation *translation) {
  return packet->hops_left > 1 && can_be_sent(look_up_skb_hop(skb, packet, translation));
}

INLINE int send_by_short_cut(struct __sk_buff *skb, const struct packet *packet,
                             struct translation *translation) {
  const struct hop *hop = &translation->hop;
  if (packet->hops_left <= 1)
    return SHORT_CUT_DECLINED;
  enum hop_status status = hop_is_good_for(hop, length_on_wire(skb, packet))
                               ? HOP_KNOWN
                               : look_up_skb_hop(skb, packet, translation);
  if (status == HOP_TOO_BIG && !packet->may_fragment) {
    report(OUTCOME_DROP_TOO_BIG, &packet->tuple, 0, NULL);
    return send_error(skb, packet, hop->length);
  }
  if (!can_be_sent(status))
    return SHORT_CUT_DECLINED;

  if (!rewrite_transport(skb, packet, &translation->to, 1))
    return drop(OUTCOME_DROP_REWRITE_FAILED, packet);
  // The node's own flows may lead into any kind of tunnel, and some need the route on the packet.
  if (status == HOP_NEEDS_NEIGHBOUR || packet->tuple.side == SIDE_EGRESS)
    return send_through(skb, packet, hop->ifindex);
  if ((!packet->l3 && !blank_ethernet(skb, packet)) || !address_to_hop(FRAME_OF(skb), hop))
    return drop(OUTCOME_DROP_REWRITE_FAILED, packet);
  skb->tc_index = FINISHED;
  return (int)bpf_redirect(hop->ifindex, 0);
}
