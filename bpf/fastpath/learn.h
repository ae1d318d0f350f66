// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// The egress half of learning: compares a packet with its note, and leases the difference.
#pragma once

#include "observe.h"
#include "service.h"

INLINE struct note *find_note(__u32 label) {
  struct note *note = array_element(&notes, 0);
  return note && note->serial == argument_of(label) && note->task == bpf_get_current_task() ? note
                                                                                            : NULL;
}

// Runs first in the egress hook, where the packet is still as netfilter left it. Returns false if
// the packet must be dropped.
SUBPROGRAM int leave_stack(struct __sk_buff *skb, __u32 l3) {
  __u32 label = skb->tc_index;
  struct segment segment = {};
  if (!(l3 ? read_segment(FRAME_OF(skb), ETH_HLEN, skb->protocol, &segment)
           : read_segment(FRAME_OF(skb), 0, skb->protocol, &segment)))
    return true;
  enum label kind = kind_of(label);
  if (kind == LABEL_SHIFTED)
    return !(segment.flags & TCP_RST) || restore_sequence(skb, l3 + ip_header_size(&segment),
                                                          &segment, argument_of(take_label(skb)));

  reverse(&segment.tuple);
  enum tracking tracking = read_tracking(skb, &segment.tuple, kind != LABEL_OBSERVED);
  struct note *note = kind == LABEL_SKIPPED ? NULL : find_note(label);
  if (note) {
    note->tracked = segment.tuple;
    note->tracking = tracking;
  }
  return true;
}

// Whether the packet changed in nothing that an action cannot repeat.
INLINE bool is_repeatable(const struct segment *before, const struct segment *after) {
  return before->length == after->length && before->sequence == after->sequence &&
         before->tos == after->tos && before->ipv6 == after->ipv6 &&
         before->flags == after->flags && before->tuple.protocol == after->tuple.protocol;
}

SUBPROGRAM int write_action(struct __sk_buff *skb, struct fast_flow *flow,
                            const struct note *note) {
  if (!flow || !note)
    return 0;
  const struct segment *before = &note->segment, *after = &note->after;
  struct change change = change_between(&before->tuple, &after->tuple);
  // The TTL is the high byte of its 16 bits, and the hop limit is the low one.
  __u32 shift = after->ipv6 ? 0 : 8;
  __u32 hops = bpf_htons(after->hops_left << shift) + negate(bpf_htons(before->hops_left << shift));
  struct fast_action action = {
      .to = after->tuple,
      .ifindex = skb->ifindex,
      .mark = skb->mark,
      .priority = skb->priority,
      // Ones' complement has two zeros, and a plain one saves a call for each packet.
      .address_change = change.addresses == 0xffff ? 0 : change.addresses,
      .port_change = change.ports == 0xffff ? 0 : change.ports,
      .header_change = fold((__u64)change.addresses + hops),
      .hops_left = after->hops_left,
      .exits = bypass_flags_of(skb->ifindex),
  };
  read_link_addresses(FRAME_OF(skb), 0, action.link_addresses);
  flow->lease.until = 0;
  barrier();
  flow->arrival = note->arrival;
  flow->action = action;
  flow->sum = SUM_OF(&action) + SUM_OF(&before->tuple);
  return 0;
}

// Returns whether the flow is a Service's. `member` stays blank if this node has no flow for it.
INLINE bool identify(struct note *note, bool skipping) {
  __builtin_memset(&note->member, 0, sizeof(note->member));
  set_reply(&note->answer, &note->after.tuple, SIDE_INGRESS);
  if (find_service_flow(&note->segment.tuple, &note->member, skipping) ||
      find_service_flow(&note->answer, &note->member, skipping))
    return true;
  set_reply(&note->answer, &note->segment.tuple, SIDE_INGRESS);
  return goes_to_local_backend(&note->after.tuple) || goes_to_local_backend(&note->answer);
}

// Returns `enum standing`. The lease of a TCP flow puts both its directions in our care.
SUBPROGRAM int judge_tcp(struct __sk_buff *skb, struct fast_flow *flow, const struct note *note) {
  const struct fast_settings *fast = get_fast_settings();
  if (!flow || !note || !fast)
    return STANDING_NOT_ESTABLISHED;
  struct fast_flow *partner = find_partner(flow);
  if (!partner)
    return STANDING_AWAITING_OTHER_DIRECTION;
  if (partner->has_sent_fin || partner->is_over)
    return STANDING_CLOSING;

  if (note->tracking & TRACKING_EXISTS) {
    enum standing standing = STANDING_LEASED;
    if (!(note->tracking & TRACKING_ESTABLISHED)) {
      standing = STANDING_NOT_ESTABLISHED;
    } else if (!(note->tracking & TRACKING_LIBERAL)) {
      // Ask even under the sysctl, which may be turned off while the connection lives.
      ask_for_liberal(&note->tracked, now_cheaply());
      standing = fast->is_liberal ? STANDING_LEASED : STANDING_AWAITING_AGENT;
    }
    if (standing != STANDING_LEASED) {
      partner->lease.until = 0;
      return standing;
    }
    if (!flow->is_skipped)
      read_tracking(skb, &note->tracked, true);
  } else if (may_be_tracked(skb)) {
    return STANDING_CONNTRACK_ZONE;
  }
  flow->is_skipped = partner->is_skipped = true;
  return STANDING_LEASED;
}

INLINE enum standing judge(struct __sk_buff *skb, struct fast_flow *flow, const struct note *note) {
  const struct segment *after = &note->after;
  if (!(bypass_flags_of(note->arrival.ifindex) & BYPASS_FROM))
    return STANDING_INPUT_DEVICE;
  if (!(flow->action.exits & BYPASS_TO) || skb->vlan_present || note->sightings > 1)
    return STANDING_OUTPUT_DEVICE;
  if (!is_repeatable(&note->segment, after))
    return STANDING_PACKET_ALTERED;
  if (note->tracking & TRACKING_HELPED)
    return STANDING_CONNTRACK_HELPER;
  return is_tcp(after) ? judge_tcp(skb, flow, note) : STANDING_LEASED;
}

// Enters the note's flow in the cache, if it has room. Returns whether it gave the flow a lease.
SUBPROGRAM int lease_flow(struct __sk_buff *skb, struct note *note) {
  const struct fast_settings *fast = get_fast_settings();
  if (!fast || !note)
    return false;
  const struct tuple *key = &note->segment.tuple;
  struct place place = place_of(key);
  struct fast_flow *flow = find_at(place, key);
  if (!flow) {
    flow = place.bucket ? admit(place, key, now_cheaply()) : NULL;
    if (!flow)
      return false;
    flow->next = note->segment.sequence_end;
    flow->standing = STANDING_AWAITING_OTHER_DIRECTION;
  }

  note->sightings++;
  flow->member = note->member;
  write_action(skb, flow, note);
  enum standing before = flow->standing, standing = judge(skb, flow, note);
  flow->standing = standing;
  if (standing != STANDING_LEASED)
    return false;
  if (before != STANDING_LEASED) {
    struct backend backend = {note->member.address, note->member.port, 0};
    report(OUTCOME_SHORT_CUT_TAKEN, key, note->member.id, &backend);
  }
  start_lease(&flow->lease, fast, note->epoch, note->length, now_cheaply());
  return true;
}

// Runs last in the egress hook, where the packet is as it will be on the wire.
SUBPROGRAM int learn(struct __sk_buff *skb, __u32 label) {
  const struct fast_settings *fast = get_fast_settings();
  struct note *note = find_note(label);
  if (fast && note && read_segment(FRAME_OF(skb), ETH_HLEN, skb->protocol, &note->after) &&
      (identify(note, false) || fast->mode == FAST_ALL) && lease_flow(skb, note) && note->member.id)
    identify(note, true);
  return 0;
}
