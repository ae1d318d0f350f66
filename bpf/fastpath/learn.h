// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// The egress half of learning: finishes what the labels ask for, and hands a sample to its kind.
#pragma once

#include "answer.h"
#include "busy.h"
#include "review.h"
#include "young.h"

enum {
  SHOWN_LABELS = LABEL_SHOWN_AS_RESET | LABEL_SHOWN_OLD_ACK,
  TIMEOUT_LABELS = LABEL_KEEPS_OPEN | LABEL_MAY_RESET | LABEL_ENDS_CONNECTION,
};

// Runs first in the egress hook, where the packet is still as netfilter left it.
SUBPROGRAM int after_netfilter(struct __sk_buff *skb, __u32 l3, __u32 label) {
  struct sample *sample = find_sample(label);
  struct review *review = get_review();
  if (sample)
    sample->tracking.status = 0;
  // The entry is looked at once the handshake is over.
  if (!review || (sample && sample->kind == ENTRY_HANDSHAKE))
    return 0;
  struct packet *packet = &review->packet;
  if (!parse_for_review(skb, l3, packet) ||
      ((label & SHOWN_LABELS) && !restore_numbers(skb, packet, label)))
    return 0;
  if (!(packet->signals & SIGNAL_RST))
    label &= ~LABEL_MAY_RESET;
  reverse(&packet->tuple);
  packet->tuple.side = SIDE_INGRESS;
  if (sample) {
    sample->tracked = packet->tuple;
    follow_conntrack(skb, &sample->tracked, label, &sample->tracking);
  } else if (label & TIMEOUT_LABELS) {
    follow_conntrack(skb, &packet->tuple, label, &review->tracking);
  }
  return 0;
}

// Runs last in the egress hook, where the packet is as it will be on the wire.
SUBPROGRAM int learn(struct __sk_buff *skb, __u32 l3, __u32 label) {
  const struct fast_settings *fast = get_fast_settings();
  struct sample *sample = find_sample(label);
  if (!fast || !sample || !read_skb_segment(skb, l3, &sample->after) || !is_sample(skb, sample))
    return 0;
  bool takes_all = fast->mode == FAST_ALL;
  if ((sample->kind == ENTRY_BUSY || !takes_all) && !identify(sample, false) && !takes_all)
    return 0;
  derive_action(skb, sample);
  switch (sample->kind) {
  case ENTRY_HANDSHAKE:
    return learn_syn_ack(skb, sample);
  case ENTRY_YOUNG:
    return learn_young(skb, sample);
  case ENTRY_ANSWERS:
    return learn_answers(skb, sample);
  default:
    return learn_busy(skb, sample) && identify(sample, true);
  }
}
