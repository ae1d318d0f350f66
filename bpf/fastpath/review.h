// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// Makes up for the TCP segments that conntrack has missed. No program can write an entry's sequence
// numbers, so a segment that crosses the stack is shown to conntrack with numbers that it accepts,
// and gets its own back at egress. Should that fail, as it does for fragments, the receiver sees an
// old acknowledgement, or a reset that is out of its window: nothing that a network could not do.
//
// A young connection leaves its entry at most YOUNG_BYTES behind, and the entry catches up with
// each end's next segment. A busy one leaves it behind for good, so the agent makes it liberal.
#pragma once

#include "../flow/tcp.h"
#include "conntrack.h"

struct review {
  struct packet packet;
  struct tracking tracking;
  struct address receiver;
  // The last segment that conntrack saw was a reset.
  bool saw_reset;
  // It is known not to be for the node itself.
  bool is_forwarded;
  __s32 jiffies_left;
};

enum { OPTION_SACK = 5, OPTION_EXPERIMENT = 253 };

INLINE struct review *get_review(void) { return GET_SCRATCH(SCRATCH_REVIEW, struct review); }

// Parses the segment as conntrack will, or did.
INLINE bool parse_for_review(struct __sk_buff *skb, __u32 l3, struct packet *packet) {
  *packet = (struct packet){.l3 = l3, .ipv6 = skb->protocol == bpf_htons(ETH_P_IPV6)};
  return is_ip(skb) && parse_linear(skb, packet) == PACKET_TRANSPORT;
}

// Flips bits in the word that starts `offset` bytes into the TCP header. The urgent pointer makes
// up for it, so the checksum stays right whether or not a device has yet to finish it.
INLINE void flip_word(struct __sk_buff *skb, __u32 l4, __u32 offset, __u32 bits) {
  struct tcphdr *tcp = HEADER_AT(FRAME_OF(skb), l4, struct tcphdr);
  word32 *word = HEADER_AT(FRAME_OF(skb), l4 + offset, word32);
  if (!tcp || !word)
    return;
  __u32 from = *word, to = from ^ bpf_htonl(bits);
  *word = to;
  tcp->urg_ptr = or_plain_zero(fold((__u64)tcp->urg_ptr + from + ~to));
}

// Doing this again undoes it. `difference` is the exclusive or of the real number and the shown.
SUBPROGRAM int substitute(struct __sk_buff *skb, __u32 l4, __u32 label, __u32 difference) {
  __u8 detail = label >> LABEL_DETAIL_SHIFT;
  bool is_reset = label & LABEL_SHOWN_AS_RESET;
  __u32 byte = is_reset ? FLAGS_BYTE : detail;
  __u32 bits = is_reset ? detail : OPTION_SACK ^ OPTION_EXPERIMENT;
  flip_word(skb, l4,
            is_reset ? __builtin_offsetof(struct tcphdr, seq)
                     : __builtin_offsetof(struct tcphdr, ack_seq),
            difference);
  if (detail)
    flip_word(skb, l4, byte & ~3, bits << 8 * (3 - (byte & 3)));
  return 0;
}

// Returns the label.
INLINE __u32 show(struct __sk_buff *skb, const struct review *review, __u32 label, __u32 real,
                  __u32 shown) {
  volatile struct label_slot *slot = label_slot(id_of(skb));
  // No egress hook would restore a segment for the node itself.
  if (!slot || (!review->is_forwarded && is_node_address(&review->receiver)))
    return LABEL_NONE;
  slot->numbers = (__u64)real << 32 | shown;
  substitute(skb, review->packet.l4, label, real ^ shown);
  return label;
}

// Runs first in the egress hook. Returns whether the label was this segment's.
INLINE bool restore_numbers(struct __sk_buff *skb, const struct packet *packet, __u32 label) {
  volatile struct label_slot *slot = label_slot(id_of(skb));
  if (!slot || !skb->ingress_ifindex)
    return false;
  __u64 numbers = slot->numbers;
  __u32 real = numbers >> 32, shown = numbers;
  if (shown != (label & LABEL_SHOWN_AS_RESET ? packet->sequence : packet->acknowledged))
    return false;
  substitute(skb, packet->l4, label, real ^ shown);
  return true;
}

// Whether `number` may be one that a young connection has reached behind conntrack's back.
INLINE bool is_just_after(__u32 number, __u32 seen) { return number - seen - 1 <= YOUNG_BYTES; }

// Returns where in the TCP header a SACK option acknowledges such data, or zero.
SUBPROGRAM int find_sack_of_missed_data(struct __sk_buff *skb, const struct packet *packet,
                                        __u32 seen) {
  enum { FIRST_RIGHT_EDGE = 6, BLOCK = 8, MOST_BLOCKS = 4 };
  __u32 offset = find_tcp_option(skb, packet, OPTION_SACK);
  const __u8 *length = offset ? bytes_at(FRAME_OF(skb), offset + 1, 1) : NULL;
  for (__u32 at = FIRST_RIGHT_EDGE; packet && length && at < *length && at < MOST_BLOCKS * BLOCK;
       at += BLOCK) {
    const word32 *edge = HEADER_AT(FRAME_OF(skb), offset + at, word32);
    if (edge && is_just_after(bpf_ntohl(*edge), seen))
      return (int)offset - packet->l4;
  }
  return 0;
}

// Conntrack calls a segment invalid if it acknowledges data that conntrack has not seen.
INLINE __u32 show_old_ack(struct __sk_buff *skb, const struct review *review) {
  const struct packet *packet = &review->packet;
  __u32 seen = review->tracking.receiver.next;
  if (!(packet->signals & SIGNAL_ACK))
    return LABEL_NONE;
  __u32 sack = find_sack_of_missed_data(skb, packet, seen) & 0xff;
  bool is_ahead = is_just_after(packet->acknowledged, seen);
  if (!is_ahead && !sack)
    return LABEL_NONE;
  return show(skb, review, LABEL_SHOWN_OLD_ACK | sack << LABEL_DETAIL_SHIFT, packet->acknowledged,
              is_ahead ? seen : packet->acknowledged);
}

INLINE __u32 show_as_reset(struct __sk_buff *skb, const struct review *review, __u32 sequence) {
  const struct packet *packet = &review->packet;
  __u32 flipped = packet->signals ^ SIGNAL_RST;
  return show(skb, review, LABEL_SHOWN_AS_RESET | flipped << LABEL_DETAIL_SHIFT, packet->sequence,
              sequence);
}

// Only a reset with the very number that conntrack expects closes the entry. So that is also how
// conntrack learns, from one segment, of a close whose FINs it has missed.
INLINE __u32 close_entry(struct __sk_buff *skb, const struct review *review) {
  const struct tracking *tracking = &review->tracking;
  bool holds_port =
      (tracking->status & CONNTRACK_STATUS_SNAT) && !(review->packet.signals & SIGNAL_RST);
  return show_as_reset(skb, review, tracking->receiver.acknowledged) |
         (holds_port ? LABEL_ENDS_CONNECTION : 0);
}

// For a reset that the cache cannot vouch for. If it is forged, the receiver's challenge ACK puts
// the entry right again.
INLINE __u32 review_doubtful_reset(struct __sk_buff *skb, const struct review *review,
                                   bool was_busy) {
  __u32 sequence = review->packet.sequence, expected = review->tracking.receiver.acknowledged;
  // After 2 GiB it would seem to lie in the past, which is invalid even in a liberal entry.
  if (was_busy)
    return sequence_after(expected, sequence) ? show_as_reset(skb, review, expected + 1)
                                              : LABEL_NONE;
  return show_old_ack(skb, review) | (is_just_after(sequence, expected) ? LABEL_MAY_RESET : 0);
}

// Conntrack takes what it has missed to be unacknowledged, and cuts the timeout to five minutes.
// Only a segment with new data is sure to be acknowledged, which puts that right.
INLINE __u32 review_segment(struct __sk_buff *skb, const struct review *review) {
  const struct packet *packet = &review->packet;
  const struct tracked_end *sender = &review->tracking.sender;
  __u32 label = show_old_ack(skb, review);
  bool is_behind =
      label || sequence_after(packet->sequence, sender->next) ||
      (packet->sequence == packet->sequence_end && (sender->flags & CT_TCP_UNACKNOWLEDGED));
  return label | (is_behind ? LABEL_KEEPS_OPEN : 0);
}

INLINE bool is_over(const struct review *review, bool was_busy) {
  enum { MOST_JIFFIES_A_SECOND = 1000 };
  const struct tcp_timeouts *tcp = array_element(&tcp_timeouts, 0);
  // Any reset sets `saw_reset`, even one from far outside the window.
  bool is_ending = tcp && review->jiffies_left <= (__s32)(tcp->close * MOST_JIFFIES_A_SECOND);
  return review->tracking.tcp_state == CT_TCP_CLOSE ||
         (review->saw_reset && (was_busy || is_ending));
}

INLINE bool read_reviewed_entry(struct __sk_buff *skb, struct review *review, __u32 label) {
  struct bpf_ct_opts query;
  struct nf_conn *entry = find_conntrack(skb, &review->packet.tuple, &query);
  if (!entry)
    return false;
  bool is_reply = query.dir == CONNTRACK_REPLY_DIRECTION;
  read_entry(entry, true, is_reply, &review->tracking);
  if (!(review->packet.signals & SIGNAL_SYN) && !(label & LABEL_ENDS_CONNECTION))
    read_windows(entry, &review->tracking);
  review->saw_reset = TCP_OF(entry).last_index == CT_TCP_LAST_WAS_RST;
  review->jiffies_left = (__s32)(MORE_OF(entry)->timeout - (__u32)bpf_jiffies64());
  const struct address *like = &review->packet.tuple.source;
  review->receiver = END_OF(entry->tuplehash[1].tuple.src, like).address;
  barrier();
  if (is_reply)
    review->receiver = END_OF(entry->tuplehash[0].tuple.src, like).address;
  bpf_ct_release(entry);
  return review->tracking.status & CT_ASSURED;
}

// Runs last in the ingress hook, where the segment has the tuple that conntrack knows it by.
// Returns what to add to its label.
SUBPROGRAM int review_for_conntrack(struct __sk_buff *skb, __u32 l3, __u32 label) {
  struct review *review = get_review();
  if (!review || !parse_for_review(skb, l3, &review->packet) ||
      !read_reviewed_entry(skb, review, label))
    return LABEL_NONE;
  const struct tracking *tracking = &review->tracking;
  review->is_forwarded = label & (LABEL_WAS_BUSY | LABEL_ENDS_CONNECTION);
  enum signals signals = review->packet.signals;
  bool was_busy = (label & LABEL_WAS_BUSY) || is_liberal(tracking);
  bool is_checked = tracking->receiver.flags & CT_TCP_MAXACK_SET;

  // The firewall would let a new connection in as part of the old one.
  if (signals == SIGNAL_SYN && ((label & LABEL_ENDS_CONNECTION) || is_over(review, was_busy))) {
    delete_conntrack(skb, &review->packet.tuple);
    return LABEL_NONE;
  }
  if (signals & SIGNAL_SYN)
    return was_busy ? LABEL_KEEPS_OPEN : LABEL_NONE;
  if (label & LABEL_ENDS_CONNECTION)
    return (int)(is_checked ? close_entry(skb, review) : LABEL_NONE);
  if (options.is_locked_down && !was_busy)
    return LABEL_NONE;
  if (signals & SIGNAL_RST)
    return (int)(is_checked ? review_doubtful_reset(skb, review, was_busy) : LABEL_NONE);
  return (int)(was_busy ? LABEL_KEEPS_OPEN : review_segment(skb, review));
}
