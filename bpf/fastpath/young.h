// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// Young TCP connections, which are leased from their handshake to their close. The whole handshake
// crosses the stack, so the firewall judges every connection, and its last two segments are the
// samples of the two directions. The lease is never renewed.
//
// Conntrack's entry falls behind, but stays within the windows that it knows, so review.h can
// always bring it up to date. Nothing else depends on these entries, unless a FIN has been missed.
#pragma once

#include "../flow/tcp.h"
#include "replay.h"
#include "sample.h"

// Further back than any number that a young connection has used.
enum { YOUNG_PAST = 2 * YOUNG_BYTES };

INLINE struct fast_flow *other_direction(const struct fast_flow *flow) {
  struct fast_flow *other = array_element(&fast_flows, flow->young.other_index);
  return other && is_young(other) && other->young.other_index == flow->young.index ? other : NULL;
}

SUBPROGRAM int forget_young(struct fast_flow *flow) {
  if (!flow || !is_young(flow))
    return 0;
  struct fast_flow *other = other_direction(flow);
  if (other)
    free_way(other, other->young.index);
  free_way(flow, flow->young.index);
  return 0;
}

// Whether both FINs will have been acknowledged once this segment has passed.
INLINE bool completes_close(const struct fast_flow *flow, const struct fast_flow *other,
                            const struct segment *segment) {
  return flow->has_sent_fin && other->has_sent_fin &&
         segment->acknowledged == other->next_sequence &&
         other->young.acknowledged == flow->next_sequence;
}

INLINE void follow_young(struct fast_flow *flow, const struct segment *segment) {
  if (sequence_after(segment->sequence_end, flow->next_sequence))
    flow->next_sequence = segment->sequence_end;
  if (sequence_after(segment->acknowledged, flow->young.acknowledged))
    flow->young.acknowledged = segment->acknowledged;
  flow->has_sent_fin |= segment->flags & TCP_FIN;
}

// Unlike conntrack, the flow table can be told of each segment. Returns false if the record has
// gone, as it does when the table is replaced.
INLINE bool track_skipped(const struct fast_flow *flow, const struct fast_flow *other,
                          const struct segment *segment) {
  struct flow *record = record_at(flow->young.record - 1);
  const struct tuple *client = flow->is_reply ? &other->key : &flow->key;
  if (!record || !(record->keys & 1 << ROLE_CLIENT) || record->client_port != client->source_port ||
      !same_address(&record->client, &client->source) ||
      !same_address(&record->destination, &client->destination))
    return false;
  struct tcp_peer *self = &record->peers[CLIENT], *peer = &record->peers[BACKEND];
  if (flow->is_reply)
    self = &record->peers[BACKEND], peer = &record->peers[CLIENT];
  track_in_window(self, peer, segment->sequence_end, segment->acknowledged, segment->window);
  if (segment->flags & TCP_FIN) {
    self->marks |= MARK_FIN;
    track_closing(record, self->marks, peer->marks);
  }
  __sync_fetch_and_add(&record->uncounted, one_packet_of(segment->length));
  return true;
}

// For a segment that the lease covers. Returns whether it may skip the stack, and if so follows it.
SUBPROGRAM int skip_young(struct fast_flow *flow, const struct segment *segment) {
  struct fast_flow *other = flow && flow->kind == ENTRY_YOUNG ? other_direction(flow) : NULL;
  if (!other || !segment || (segment->flags & ~TCP_FIN) != TCP_ACK || !flow->countdown)
    return false;
  __u32 window_end = segment->acknowledged + ((__u32)segment->window << flow->young.window_scale);
  if (flow->young.data_limit - segment->sequence_end > YOUNG_PAST ||
      other->next_sequence - segment->acknowledged > YOUNG_PAST ||
      sequence_after(window_end, other->young.window_limit) ||
      completes_close(flow, other, segment))
    return false;
  if (flow->young.record && !track_skipped(flow, other, segment))
    return false;
  follow_young(flow, segment);
  if (segment->flags & TCP_FIN)
    flow->young.is_closing = other->young.is_closing = true;
  flow->countdown--;
  return true;
}

INLINE bool is_near(const struct fast_flow *flow, const struct segment *segment) {
  return segment->sequence_end - flow->next_sequence + YOUNG_PAST <= 2 * YOUNG_PAST;
}

// The sample that ends the handshake may be overwritten in a batch, so the next few are tried too.
INLINE __u32 pass_in_handshake(struct __sk_buff *skb, struct fast_flow *flow,
                               const struct fast_flow *other, const struct segment *segment) {
  // Other numbers may mean that the SYN-ACK was a late copy.
  if (segment->flags != TCP_ACK || segment->sequence != flow->next_sequence ||
      other->next_sequence - segment->acknowledged > YOUNG_PAST || !flow->countdown--) {
    forget_young(flow);
    return LABEL_REVIEW;
  }
  follow_young(flow, segment);
  // The acknowledgement of its data may skip the stack.
  __u32 label = segment->sequence == segment->sequence_end ? LABEL_NONE : LABEL_KEEPS_OPEN;
  return label | (flow->is_reply ? LABEL_NONE : take_sample(skb, segment, ENTRY_YOUNG));
}

// For a segment that will cross the stack. Returns its label.
SUBPROGRAM int pass_young(struct __sk_buff *skb, struct fast_flow *flow,
                          const struct segment *segment) {
  struct fast_flow *other = flow ? other_direction(flow) : NULL;
  if (!other || !segment) {
    forget_young(flow);
    return LABEL_REVIEW;
  }
  flow->last_on_stack = (__u64)skb;
  bool ends;
  if (segment->flags & TCP_SYN) {
    // A repeated handshake sets conntrack's state back, so it must see the ACK again.
    if (flow->kind == ENTRY_YOUNG)
      flow->lease.until = other->lease.until = 0;
    // Anyone can send a SYN. Only its acceptance means that the connection is another.
    if ((segment->flags & TCP_ACK) && !is_near(flow, segment))
      forget_young(flow);
    ends = segment->flags == TCP_SYN && flow->has_sent_fin && other->has_sent_fin;
  } else if (segment->flags & TCP_RST) {
    ends =
        segment->sequence == flow->next_sequence || segment->sequence == other->young.acknowledged;
  } else if (flow->kind == ENTRY_HANDSHAKE) {
    return (int)pass_in_handshake(skb, flow, other, segment);
  } else if (!flow->young.is_closing) {
    forget_young(flow);
    return LABEL_REVIEW;
  } else if (follow_sequence(flow, segment)) {
    follow_young(flow, segment);
    flow->seen = period_of(now_cheaply());
    if (!completes_close(flow, other, segment))
      return LABEL_REVIEW | LABEL_KEEPS_OPEN;
    ends = true;
  } else {
    ends = false;
  }
  if (ends)
    forget_young(flow);
  return ends ? LABEL_REVIEW | LABEL_ENDS_CONNECTION : LABEL_REVIEW;
}

INLINE enum hold_traffic traffic_of_young(struct __sk_buff *skb, const struct fast_settings *fast) {
  bool is_untracked = fast->hold_count && !may_be_tracked(skb);
  return TRAFFIC_SHORT | TRAFFIC_ANSWERED | (is_untracked ? TRAFFIC_UNANSWERED : 0);
}

INLINE void start_young(struct fast_flow *flow, int index, int other_index, __u32 next,
                        __u32 acknowledged) {
  enum { HANDSHAKE_PACKETS = 8 };
  flow->next_sequence = next;
  flow->countdown = HANDSHAKE_PACKETS;
  flow->young.acknowledged = acknowledged;
  flow->young.index = index;
  flow->young.other_index = other_index;
  flow->kind = ENTRY_HANDSHAKE;
}

// Makes the entries of both directions, so that none of the client's next segments goes unnoticed.
SUBPROGRAM int learn_syn_ack(struct __sk_buff *skb, struct sample *sample) {
  const struct fast_settings *fast = get_fast_settings();
  if (!fast || !sample || judge_way(skb, sample, traffic_of_young(skb, fast)) != STATE_LEASED)
    return 0;
  set_reply(&sample->answer, &sample->after.tuple, SIDE_INGRESS);
  if (find_at(slot_of(&sample->answer), &sample->answer))
    return 0;
  int of_server = take_way(&sample->segment.tuple);
  struct fast_flow *server = array_element(&fast_flows, of_server);
  int of_client = server ? take_way(&sample->answer) : -1;
  struct fast_flow *client = array_element(&fast_flows, of_client);
  if (!server)
    return 0;
  if (!client) {
    free_way(server, of_server);
    return 0;
  }
  __u32 server_next = sample->segment.sequence_end + 1, client_next = sample->segment.acknowledged;
  start_young(server, of_server, of_client, server_next, client_next);
  start_young(client, of_client, of_server, client_next, server_next);
  server->is_reply = true;
  store_action(server, sample);
  give_lease(server, fast, sample, longest_on_way(skb, sample));
  return 0;
}

// Conntrack forgives a sender that passes the end of the window by less than one more window.
INLINE void limit_young(struct fast_flow *flow, const struct tracked_end *own,
                        const struct tracked_end *peer) {
  __u32 most = own->next + YOUNG_BYTES;
  flow->young.data_limit = sequence_after(most, own->limit) ? own->limit : most;
  flow->young.window_limit = own->limit + peer->largest_window - 1;
  flow->young.window_scale = own->window_scale;
}

INLINE void limit_untracked(struct fast_flow *flow) {
  flow->young.data_limit = flow->next_sequence + YOUNG_BYTES;
  flow->young.window_limit = flow->young.data_limit + 0xffff;
}

INLINE void make_young(struct fast_flow *flow, __u32 record) {
  struct fast_bucket *bucket = bucket_of_way(flow->young.index);
  if (bucket)
    bucket->has_stale_entries = true;
  flow->young.record = record;
  flow->countdown = YOUNG_PACKETS;
  memory_fence();
  flow->kind = ENTRY_YOUNG;
}

// Returns the number of the connection's record plus one, zero if it has none, or -1 if the flow
// table knows it in some other way than by the client's segments as they arrive.
INLINE int record_of_young(const struct fast_flow *client, const struct fast_flow *server) {
  flow_ref ref = find_key(&client->key);
  if (!ref)
    return find_key(&server->key) ? -1 : 0;
  return role_of(ref) == ROLE_CLIENT ? (int)number_of(ref) + 1 : -1;
}

// For the client's segment that has ended the handshake.
SUBPROGRAM int learn_young(struct __sk_buff *skb, struct sample *sample) {
  const struct fast_settings *fast = get_fast_settings();
  if (!fast || !sample)
    return 0;
  const struct tracking *tracking = &sample->tracking;
  struct fast_flow *client = find_at(slot_of(&sample->segment.tuple), &sample->segment.tuple);
  struct fast_flow *server =
      client && client->kind == ENTRY_HANDSHAKE ? other_direction(client) : NULL;
  if (!server)
    return 0;
  int record = record_of_young(client, server);
  bool is_sound =
      tracking->status ? is_established(tracking) && !is_liberal(tracking) : !may_be_tracked(skb);
  if (record < 0 || !is_sound ||
      judge_way(skb, sample, traffic_of_young(skb, fast)) != STATE_LEASED)
    return forget_young(client);

  if (tracking->status) {
    limit_young(client, &tracking->sender, &tracking->receiver);
    limit_young(server, &tracking->receiver, &tracking->sender);
  } else {
    limit_untracked(client);
    limit_untracked(server);
  }
  if (client->last_on_stack == (__u64)skb)
    client->last_on_stack = 0;
  store_action(client, sample);
  give_lease(client, fast, sample, longest_on_way(skb, sample));
  make_young(server, record);
  make_young(client, record);
  return 0;
}
