// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// The ingress half of learning: decides what to do about a packet that will cross the stack.
#pragma once

#include "../packet/send.h"
#include "conntrack.h"
#include "replay.h"

// The packet that this CPU is observing, as it arrived.
struct note {
  struct segment segment;
  struct fast_arrival arrival;
  // The packet as it leaves, and its Service. These would not fit on the stack.
  struct segment after;
  struct member_key member;
  struct tuple answer;
  // The tuple that conntrack knows the answers by, and what it knows of them.
  struct tuple tracked;
  enum tracking tracking;
  // The stack runs in one go. Under another task, the packet has been queued: an IPS on NFQUEUE,
  // for one, must go on seeing every packet.
  __u64 task;
  __u32 epoch;
  __u32 length;
  __u8 serial;
  // How many egress hooks have seen it. A bridge that floods sends it to several.
  __u8 sightings;
};

MAP(notes, PERCPU_ARRAY, __u32, struct note, 1, 0);

SUBPROGRAM int take_note(struct __sk_buff *skb, const struct segment *segment, enum label label) {
  const struct fast_settings *fast = get_fast_settings();
  struct note *note = array_element(&notes, 0);
  if (!segment || !fast || !note || !may_learn(fast, now_cheaply()) ||
      !read_arrival(FRAME_OF(skb), 0, segment, skb->ifindex, skb->mark, &note->arrival))
    return 0;
  note->segment = *segment;
  note->task = bpf_get_current_task();
  note->epoch = epoch_for(fast, !is_tcp(segment));
  note->length = segment_length(skb, segment);
  note->sightings = 0;
  skb->tc_index = label | ++note->serial;
  return 0;
}

INLINE __u32 label_for_skipped(const struct segment *segment, bool is_exact) {
  if (segment->flags & TCP_RST)
    return LABEL_BOUNDARY | (is_exact ? BOUNDARY_EXACT_RESET : BOUNDARY_OTHER_RESET);
  return segment->flags == TCP_SYN ? LABEL_BOUNDARY | BOUNDARY_SYN : LABEL_SKIPPED;
}

INLINE void pass_uncached(struct __sk_buff *skb, const struct fast_settings *fast,
                          struct place place, const struct segment *segment) {
  // Asking the agent costs as much as a few dozen packets gain.
  enum { BUSY = 8, BUSY_ENOUGH_TO_ASK = 16 };
  bool may_be_orphan = is_tcp(segment) && place.bucket->has_orphans;
  if (may_be_orphan)
    skb->tc_index = label_for_skipped(segment, false);
  if (fast->mode < FAST_SERVICES)
    return;
  __u8 threshold = is_tcp(segment) && !fast->is_liberal ? BUSY_ENOUGH_TO_ASK : BUSY;
  if (segment->flags != TCP_ACK)
    *heat_at(place) = 0;
  else if (has_become_busy(place, threshold, now_cheaply()))
    take_note(skb, segment, may_be_orphan ? LABEL_OBSERVED_SKIPPED : LABEL_OBSERVED);
}

// After so many strays in a row, it is `next` that is wrong.
enum { LOST_TRACK = 8 };

// Conntrack must see all of a connection's beginning and end, in both directions.
INLINE void pass_boundary(struct fast_flow *flow, const struct segment *segment, bool is_exact) {
  struct fast_flow *partner = find_partner(flow);
  if (segment->flags & TCP_SYN) {
    // Anyone can send a SYN. Only its acceptance means that the sequence numbers start afresh.
    if ((segment->flags & TCP_ACK) && partner)
      flow->strays = partner->strays = LOST_TRACK;
    flow->has_sent_fin = false;
    flow->is_skipped = needs_care(flow);
    // Whichever connection goes on must prove itself busy again.
    flow->countdown = 2 * LOST_TRACK;
  } else if (segment->flags & TCP_FIN) {
    flow->has_sent_fin = true;
  }
  flow->is_over =
      segment->flags & TCP_RST ? is_exact : flow->has_sent_fin && partner && partner->has_sent_fin;
  end_lease(flow, STANDING_CLOSING);
  hand_in_traffic(flow);
  flow->has_served = false;
  if (partner) {
    end_lease(partner, STANDING_CLOSING);
    partner->is_over |= flow->is_over;
  }
}

// A flow whose leases go unused, or that cannot have one, is observed less and less often.
INLINE bool is_due(struct fast_flow *flow) {
  enum { LONGEST_BACKOFF = 63 };
  if (flow->uncounted || flow->has_served) {
    hand_in_traffic(flow);
    flow->has_served = flow->countdown = flow->backoff = 0;
    return true;
  }
  if (flow->countdown) {
    flow->countdown--;
    return false;
  }
  flow->countdown = flow->backoff;
  flow->backoff = (2 * flow->backoff + 1) & LONGEST_BACKOFF;
  return true;
}

// Returns a tc action.
SUBPROGRAM int pass_cached(struct __sk_buff *skb, struct fast_flow *flow,
                           const struct segment *segment) {
  if (!flow || !segment)
    return TC_NEXT;
  bool ends = segment->flags & (TCP_FIN | TCP_RST);
  bool is_exact = segment->sequence == flow->next;
  if (!(segment->flags & TCP_SYN) && !follow_sequence(flow, segment)) {
    // A liberal entry would believe it, though neither end will.
    if (ends && needs_care(flow) && flow->strays < LOST_TRACK)
      return TC_ACT_SHOT;
    if (!ends && skb->ifindex == flow->arrival.ifindex &&
        (!flow->is_skipped || ++flow->strays >= LOST_TRACK)) {
      flow->next = segment->sequence_end;
      flow->strays = 0;
    }
  }

  flow->seen = period_of(now_cheaply());
  if (flow->is_skipped)
    skb->tc_index = label_for_skipped(segment, is_exact);
  if (ends || (segment->flags & TCP_SYN))
    pass_boundary(flow, segment, is_exact);
  else if (segment->flags == TCP_ACK && !flow->has_sent_fin && !flow->is_over && is_due(flow))
    take_note(skb, segment, flow->is_skipped ? LABEL_OBSERVED_SKIPPED : LABEL_OBSERVED);
  return TC_NEXT;
}
