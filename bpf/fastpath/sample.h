// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// A sample is a packet that is watched as it crosses the stack, to see what the node does to it.
#pragma once

#include "../route.h"
#include "conntrack.h"
#include "egress.h"
#include "hold.h"
#include "lease.h"
#include "service.h"

struct sample {
  // The packet as it arrived.
  struct segment segment;
  struct fast_arrival arrival;
  // The entry that it is for. ENTRY_HANDSHAKE is for a SYN-ACK, and ENTRY_YOUNG for its ACK.
  enum entry_kind kind;
  __u8 serial;
  // If another task is running at egress, the packet was queued on the way, and is not learned
  // from.
  __u64 task;
  __u32 hash;
  __u32 epoch;
  __u32 length;

  // The rest is filled in at egress, and would not fit on the stack. `tracked` is the tuple that
  // conntrack knows the answers by.
  struct segment after;
  struct fast_action action;
  struct member_key member;
  struct tuple answer;
  struct tuple tracked;
  struct tracking tracking;
  // In the state STATE_HELD, the index of the hold.
  __u8 hold;
};

// A network card's packets cross each layer in batches, by default of eight.
enum { SAMPLES_AT_ONCE = 8 };

MAP(samples, PERCPU_ARRAY, __u32, struct sample, SAMPLES_AT_ONCE, 0);

// Returns the label, or LABEL_NONE if the packet cannot be one.
SUBPROGRAM int take_sample(struct __sk_buff *skb, const struct segment *segment,
                           enum entry_kind kind) {
  const struct fast_settings *fast = get_fast_settings();
  struct egress_state *egress = get_egress_state();
  bool is_unicast = skb->pkt_type == PACKET_HOST || skb->pkt_type == PACKET_OTHERHOST;
  if (!segment || segment->is_unusual || !is_unicast || !fast || !egress ||
      !may_learn(fast, now_cheaply()) ||
      (kind != ENTRY_BUSY && (options.is_locked_down || !fast->leases_short_flows)))
    return LABEL_NONE;
  __u8 serial = ++egress->serial;
  struct sample *sample = array_element(&samples, serial % SAMPLES_AT_ONCE);
  if (!sample ||
      !read_arrival(FRAME_OF(skb), 0, segment, skb->ifindex, skb->mark, &sample->arrival))
    return LABEL_NONE;
  sample->segment = *segment;
  sample->kind = kind;
  sample->serial = serial;
  sample->hash = skb->hash;
  sample->task = bpf_get_current_task();
  sample->epoch = epoch_for(fast, !is_tcp(segment));
  sample->length = segment_length(skb, segment);
  watch_for_copies(&egress->flow, ETH_HLEN + segment->length);
  return (int)(LABEL_SAMPLED | serial);
}

INLINE struct sample *find_sample(__u32 label) {
  __u8 serial = label;
  struct sample *sample = array_element(&samples, serial % SAMPLES_AT_ONCE);
  return (label & LABEL_SAMPLED) && sample && sample->serial == serial &&
                 sample->task == bpf_get_current_task()
             ? sample
             : NULL;
}

// Whether the labelled packet is the sample, and not one that has inherited its address.
INLINE bool is_sample(const struct __sk_buff *skb, const struct sample *sample) {
  return skb->ingress_ifindex && sample->segment.id == sample->after.id &&
         (!skb->hash || !sample->hash || skb->hash == sample->hash);
}

// Whether a bridge has sent the packet to other ports too, or may have.
INLINE bool was_flooded(const struct __sk_buff *skb, const struct fast_action *action) {
  const struct egress_state *egress = get_egress_state();
  return !egress || egress->flow.length != skb->len ||
         (egress->flow.ifindex && egress->flow.ifindex != skb->ifindex &&
          egress->flow.link_addresses[0] == action->link_addresses[0] &&
          egress->flow.link_addresses[1] == action->link_addresses[1]);
}

// A replayed packet is routed into IPIP as if the node had sent it. Returns whether that gives it
// the far end that a forwarded one gets.
SUBPROGRAM int keeps_next_hop(struct __sk_buff *skb, const struct sample *sample) {
  if (!sample || sample->after.ipv6)
    return false;
  const struct segment *after = &sample->after;
  __be32 next_hops[2];
  for (int is_own = 0; is_own < 2; is_own++) {
    struct bpf_fib_lookup route = {.family = ADDRESS_FAMILY_IPV4,
                                   .l4_protocol = after->tuple.protocol,
                                   .sport = is_own ? 0 : after->tuple.source_port,
                                   .dport = is_own ? 0 : after->tuple.destination_port,
                                   .tot_len = ANY_MTU_FITS,
                                   .ifindex = is_own ? skb->ifindex : skb->ingress_ifindex,
                                   .tos = after->tos,
                                   .ipv4_src = after->tuple.source.words[3],
                                   .ipv4_dst = after->tuple.destination.words[3]};
    long result = bpf_fib_lookup(skb, &route, sizeof(route), is_own ? BPF_FIB_LOOKUP_OUTPUT : 0);
    if (!leads_somewhere(result) || route.ifindex != skb->ifindex)
      return false;
    next_hops[is_own] = route.ipv4_dst;
  }
  return next_hops[0] == next_hops[1];
}

// Whether the packet changed in nothing that an action cannot repeat.
INLINE bool is_repeatable(const struct segment *before, const struct segment *after) {
  return before->length == after->length && before->sequence == after->sequence &&
         before->tos == after->tos && before->ipv6 == after->ipv6 &&
         before->flags == after->flags && before->tuple.protocol == after->tuple.protocol;
}

SUBPROGRAM int derive_action(struct __sk_buff *skb, struct sample *sample) {
  if (!sample)
    return 0;
  const struct segment *before = &sample->segment, *after = &sample->after;
  struct change change = change_between(&before->tuple, &after->tuple);
  // The TTL is the high byte of its 16 bits, and the hop limit is the low one.
  __u32 shift = after->ipv6 ? 0 : 8;
  __u32 hops = bpf_htons(after->hops_left << shift) + negate(bpf_htons(before->hops_left << shift));
  struct fast_action *action = &sample->action;
  *action = (struct fast_action){
      .ifindex = skb->ifindex,
      .mark = skb->mark,
      .priority = skb->priority,
      .address_change = or_plain_zero(change.addresses),
      .port_change = or_plain_zero(change.ports),
      .header_change = fold((__u64)change.addresses + hops),
      .hops_left = after->hops_left,
  };
  action->to = after->tuple;
  action->exits = bypass_flags_of(skb->ifindex);
  if (!after->is_raw)
    read_link_addresses(FRAME_OF(skb), 0, action->link_addresses);
  return 0;
}

// Returns `enum fast_path_state`: whether the sample's way through the node may be skipped.
SUBPROGRAM int judge_way(struct __sk_buff *skb, struct sample *sample, enum hold_traffic traffic) {
  if (!sample)
    return STATE_PACKET_ALTERED;
  const struct segment *after = &sample->after;
  int hold = find_hold(&sample->segment.tuple, &after->tuple, sample->arrival.ifindex, skb->ifindex,
                       traffic);
  sample->hold = hold;
  if (hold != FAST_HOLDS)
    return STATE_HELD;
  if (!(bypass_flags_of(sample->arrival.ifindex) & BYPASS_FROM))
    return STATE_INPUT_DEVICE;
  if (!is_repeatable(&sample->segment, after))
    return STATE_PACKET_ALTERED;
  if (!(sample->action.exits & BYPASS_TO) || skb->vlan_present ||
      (!after->is_raw && was_flooded(skb, &sample->action)) ||
      ((sample->action.exits & BYPASS_TO_ROUTED) && !keeps_next_hop(skb, sample)))
    return STATE_OUTPUT_DEVICE;
  return is_helped(&sample->tracking) || was_sent_by_ipvs(skb) ? STATE_CONNTRACK_HELPER
                                                               : STATE_LEASED;
}

// Returns whether the flow is a Service's. `member` stays blank if this node has no flow for it.
SUBPROGRAM int identify(struct sample *sample, bool skipping) {
  if (!sample)
    return false;
  __builtin_memset(&sample->member, 0, sizeof(sample->member));
  set_reply(&sample->answer, &sample->after.tuple, SIDE_INGRESS);
  if (find_service_flow(&sample->segment.tuple, &sample->member, skipping) ||
      find_service_flow(&sample->answer, &sample->member, skipping))
    return true;
  set_reply(&sample->answer, &sample->segment.tuple, SIDE_INGRESS);
  return goes_to_local_backend(&sample->after.tuple) || goes_to_local_backend(&sample->answer);
}

INLINE void store_action(struct fast_flow *flow, const struct sample *sample) {
  flow->lease.until = 0;
  memory_fence();
  flow->arrival = sample->arrival;
  flow->action = sample->action;
}

// Follows `store_action`. The sum comes only now, so that a reader under the last lease cannot take
// an action that was then refused.
INLINE void give_lease(struct fast_flow *flow, const struct fast_settings *fast,
                       const struct sample *sample, __u32 longest) {
  flow->state = STATE_LEASED;
  flow->sum = SUM_OF(&sample->action) + SUM_OF(&flow->key);
  start_lease(&flow->lease, fast, sample->epoch, longest, now_cheaply());
}

// A short flow's sample says nothing of how long its other packets are.
INLINE __u32 longest_on_way(struct __sk_buff *skb, const struct sample *sample) {
  __u32 mtu = path_mtu(skb, sample->after.hops_left != sample->segment.hops_left);
  return mtu > sample->length ? mtu : sample->length;
}

// An entry whose leases go unused, or that cannot have one, is sampled less and less often.
INLINE bool should_sample(struct fast_flow *flow) {
  enum { LONGEST_BACKOFF = 63 };
  if (flow->unflushed || flow->was_used) {
    flush_counters(flow);
    flow->was_used = flow->countdown = flow->backoff = 0;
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
