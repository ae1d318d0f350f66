// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// Busy flows. Each direction has a lease of its own, which one of its own packets renews.
#pragma once

#include "../packet/send.h"
#include "replay.h"
#include "sample.h"

// After this many packets in a row outside the window, `next_sequence` is taken to be wrong.
enum { RESYNC_AFTER = 8 };

// Not a label: the packet must be dropped.
enum { MUST_DROP = -1 };

// Counts a packet whose flow is not cached. Returns whether to sample it.
INLINE bool makes_flow_busy(const struct fast_settings *fast, struct cache_slot slot,
                            const struct segment *segment) {
  // Having the agent make an entry liberal pays only after a few dozen packets.
  enum { BUSY = 8, BUSY_ENOUGH_TO_ASK = 16 };
  __u8 threshold = is_tcp(segment) && !fast->is_liberal ? BUSY_ENOUGH_TO_ASK : BUSY;
  if (segment->flags == TCP_ACK)
    return has_become_busy(slot, threshold, now_cheaply());
  *packet_count_at(slot) = 0;
  return false;
}

INLINE __u32 label_for_skipped(const struct segment *segment, bool is_exact) {
  if (!(segment->flags & TCP_RST) && segment->flags != TCP_SYN)
    return LABEL_KEEPS_OPEN;
  bool ends = (segment->flags & TCP_RST) && is_exact;
  return LABEL_REVIEW | LABEL_WAS_BUSY | (ends ? LABEL_ENDS_CONNECTION : 0);
}

// Conntrack must see all of a connection's beginning and end, in both directions.
INLINE void pass_control_segment(struct fast_flow *flow, const struct segment *segment,
                                 bool is_exact) {
  struct fast_flow *other = find_reverse(flow);
  if (segment->flags & TCP_SYN) {
    // Anyone can send a SYN. Only its acceptance means that the sequence numbers start afresh.
    if ((segment->flags & TCP_ACK) && other)
      flow->out_of_window = other->out_of_window = RESYNC_AFTER;
    flow->has_sent_fin = false;
    flow->is_skipped = conntrack_is_stale(flow);
    // A new connection on these ports must get busy before it is sampled.
    flow->countdown = 2 * RESYNC_AFTER;
  } else if (segment->flags & TCP_FIN) {
    flow->has_sent_fin = true;
  }
  flow->is_closed =
      segment->flags & TCP_RST ? is_exact : flow->has_sent_fin && other && other->has_sent_fin;
  end_lease(flow, STATE_CLOSING);
  flush_counters(flow);
  flow->was_used = false;
  if (other) {
    end_lease(other, STATE_CLOSING);
    other->is_closed |= flow->is_closed;
  }
}

// For a packet that will cross the stack. Returns its label.
SUBPROGRAM int pass_busy(struct __sk_buff *skb, struct fast_flow *flow,
                         const struct segment *segment) {
  if (!flow || !segment)
    return LABEL_NONE;
  bool ends = segment->flags & (TCP_FIN | TCP_RST);
  bool is_exact = segment->sequence == flow->next_sequence;
  if (!(segment->flags & TCP_SYN) && !follow_sequence(flow, segment)) {
    // The endpoint will ignore this FIN or RST, but it would close a liberal entry.
    if (ends && conntrack_is_stale(flow) && flow->out_of_window < RESYNC_AFTER)
      return MUST_DROP;
    if (!ends && skb->ifindex == flow->arrival.ifindex &&
        (!flow->is_skipped || ++flow->out_of_window >= RESYNC_AFTER)) {
      flow->next_sequence = segment->sequence_end;
      flow->out_of_window = 0;
    }
  }

  flow->seen = period_of(now_cheaply());
  flow->last_on_stack = (__u64)skb;
  __u32 label = is_tcp(segment) ? LABEL_REVIEW : LABEL_NONE;
  if (flow->is_skipped)
    label = label_for_skipped(segment, is_exact);
  if (ends || (segment->flags & TCP_SYN))
    pass_control_segment(flow, segment, is_exact);
  else if (segment->flags == TCP_ACK && !flow->has_sent_fin && !flow->is_closed &&
           should_sample(flow))
    label |= take_sample(skb, segment, ENTRY_BUSY);
  return (int)label;
}

// Returns `enum fast_path_state`. A lease in either direction makes the conntrack entry stale.
SUBPROGRAM int judge_connection(struct __sk_buff *skb, struct fast_flow *flow,
                                struct sample *sample) {
  const struct fast_settings *fast = get_fast_settings();
  if (!flow || !sample || !fast)
    return STATE_NOT_ESTABLISHED;
  struct fast_flow *other = find_reverse(flow);
  if (!other)
    return STATE_AWAITING_OTHER_DIRECTION;
  if (other->has_sent_fin || other->is_closed)
    return STATE_CLOSING;

  if (sample->tracking.status) {
    enum fast_path_state state = STATE_LEASED;
    if (!is_established(&sample->tracking)) {
      state = STATE_NOT_ESTABLISHED;
    } else if (!is_liberal(&sample->tracking)) {
      // Ask even under the sysctl, which may be turned off while the connection lives.
      ask_for_liberal(&sample->tracked, now_cheaply());
      state = fast->is_liberal ? STATE_LEASED : STATE_AWAITING_AGENT;
    }
    if (state != STATE_LEASED) {
      other->lease.until = 0;
      return state;
    }
    if (!flow->is_skipped)
      follow_conntrack(skb, &sample->tracked, LABEL_KEEPS_OPEN, &sample->tracking);
  } else if (may_be_tracked(skb)) {
    return STATE_CONNTRACK_ZONE;
  }
  flow->is_skipped = other->is_skipped = true;
  return STATE_LEASED;
}

// Enters the sample's flow in the cache, if that has room. Returns whether it gave a lease.
SUBPROGRAM int learn_busy(struct __sk_buff *skb, struct sample *sample) {
  const struct fast_settings *fast = get_fast_settings();
  if (!fast || !sample)
    return false;
  const struct tuple *key = &sample->segment.tuple;
  struct cache_slot slot = slot_of(key);
  struct fast_flow *flow = find_at(slot, key);
  if (!flow) {
    flow = slot.bucket ? admit(slot, key, now_cheaply()) : NULL;
    if (!flow)
      return false;
    flow->next_sequence = sample->segment.sequence_end;
    flow->state = STATE_AWAITING_OTHER_DIRECTION;
    flow->last_on_stack = (__u64)skb;
  }
  if (flow->kind != ENTRY_BUSY)
    return false;

  flow->id = sample->member.id;
  flow->is_reply = key->source_port == sample->member.port &&
                   same_address(&key->source, &sample->member.address);
  store_action(flow, sample);
  // An entry in a zone cannot be looked up, so a flow that seems unanswered may be either.
  bool is_answered = sample->tracking.status & CONNTRACK_STATUS_SEEN_REPLY;
  enum fast_path_state before = flow->state;
  enum fast_path_state state =
      judge_way(skb, sample, TRAFFIC_ANSWERED | (is_answered ? 0 : TRAFFIC_UNANSWERED));
  if (state == STATE_LEASED && is_tcp(&sample->after))
    state = judge_connection(skb, flow, sample);
  flow->state = state;
  flow->hold = sample->hold;
  if (state != STATE_LEASED)
    return false;
  if (before != STATE_LEASED) {
    struct backend backend = {sample->member.address, sample->member.port, 0};
    report(OUTCOME_SHORT_CUT_TAKEN, key, sample->member.id, &backend);
  }
  give_lease(flow, fast, sample, sample->length);
  return true;
}
