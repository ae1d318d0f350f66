// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// ICMP errors and redirects that quote a packet of one of our flows.
#pragma once

#include "../packet/send.h"
#include "../select/frontend.h"
#include "follow.h"

// The stack has no room for a second packet.
INLINE struct packet *start_quote(__u32 l3) {
  struct packet *quoted = GET_SCRATCH(SCRATCH_QUOTE, struct packet);
  if (quoted)
    *quoted = (struct packet){.l3 = l3, .quoted = true};
  return quoted;
}

// An error travels the way an answer to the quoted packet would, so that is the tuple to look up.
SUBPROGRAM int follow_quote(struct __sk_buff *skb, const struct packet *error,
                            struct packet *quoted, struct translation *translation) {
  if (!error || !quoted || !translation)
    return false;
  quoted->ipv6 = error->ipv6;
  if (!pull_headers(skb) || parse_linear(skb, quoted) != PACKET_TRANSPORT ||
      !same_address(&quoted->tuple.source, &error->tuple.destination))
    return false;

  quoted->tuple.side = error->tuple.side;
  quoted->failure = error->failure;
  reverse(&quoted->tuple);
  enum following result = follow_on_device(skb, quoted, translation, JUST_LOOK);
  reverse(&quoted->tuple);
  return result == FOLLOW_TRANSLATED && translation->exit != EXIT_UNTOUCHED;
}

SUBPROGRAM int pass_icmp_error(struct __sk_buff *skb, const struct packet *error,
                               struct translation *translation) {
  if (!error || !translation)
    return TC_NEXT;
  struct packet *quoted = start_quote(error->payload);
  if (!quoted || !follow_quote(skb, error, quoted, translation))
    return TC_NEXT;
  if (translation->exit == EXIT_DROP)
    return TC_ACT_SHOT;
  if (!options.has_bpf_nat)
    return TC_NEXT;
  if (!rewrite_icmp_error(skb, error, quoted, &translation->to))
    return drop(OUTCOME_DROP_REWRITE_FAILED, error);
  return send_on(skb, error, translation);
}

// In IPv6 the quote is an option, after two addresses and perhaps a link-layer address option.
INLINE __u32 quote_in_redirect(struct __sk_buff *skb, const struct packet *redirect) {
  enum { OPTION_UNIT = 8, OPTION_REDIRECTED_HEADER = 4 };
  if (!redirect->ipv6)
    return redirect->payload;
  __u32 offset = redirect->payload + 2 * sizeof(struct address);
  struct {
    __u8 type, units;
  } option = {};
  if (!bpf_skb_load_bytes(skb, offset, &option, sizeof(option)) &&
      option.type != OPTION_REDIRECTED_HEADER)
    offset += option.units * OPTION_UNIT;
  return offset + OPTION_UNIT;
}

// When a translated packet leaves by the device that it came in by, the node sends an ICMP
// redirect. That names the backend, which the client never addressed, so it is dropped. So is one
// for a frontend, as a stray FIN causes: it would turn the client away from this node for minutes.
SUBPROGRAM int pass_icmp_redirect(struct __sk_buff *skb, const struct packet *redirect,
                                  struct translation *spare) {
  if (!redirect || redirect->tuple.side != SIDE_EGRESS)
    return TC_NEXT;
  struct packet *quoted = start_quote(quote_in_redirect(skb, redirect));
  struct frontend frontend = {};
  if (!quoted || !(follow_quote(skb, redirect, quoted, spare) ||
                   find_frontend(&quoted->tuple, ORIGIN_OUTSIDE, &frontend) == READ_WHOLE))
    return TC_NEXT;
  return drop(OUTCOME_DROP_ICMP_REDIRECT, quoted);
}
