// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// Finds a packet's flow, and says how to translate it. tc and XDP both come through here.
#pragma once

#include "../clock.h"
#include "links.h"
#include "track.h"

#define HOP_LIFETIME (100 * MILLISECOND)

struct match {
  // The key of the flow's owner.
  struct tuple owner;
  // The owner; or the link itself, if it is retired.
  struct flow *flow;
  // The entry under the packet's own tuple.
  const struct flow *entry;
  enum role role;
};

INLINE bool match_flow(const struct tuple *key, struct match *match) {
  match->owner = *key;
  struct flow *entry = find_flow(&match->owner);
  if (!entry)
    return false;
  match->entry = match->flow = entry;
  match->role = entry->role;
  if (match->role == ROLE_OWNER)
    return true;
  match->owner = entry->owner;
  if (!still_under(entry, key))
    return false;
  if (!(entry->flags & FLOW_RETIRED))
    match->flow = find_flow(&match->owner);
  return match->flow;
}

// Call it after reading from the flow, and before acting on what was read.
INLINE bool match_holds(const struct match *match, const struct tuple *key) {
  return still_under(match->flow, match->flow->flags & FLOW_RETIRED ? key : &match->owner);
}

INLINE bool may_take_short_cut(const struct match *match, const struct tuple *key) {
  const struct flow *flow = match->flow;
  if (key->side == SIDE_INGRESS)
    return flow->flags & FLOW_SHORT_CUT;
  // Conntrack never sees the replies to the node's own flows, so it would call the rest invalid.
  return (flow->flags & FLOW_FROM_NODE) && key->protocol != PROTOCOL_UDP &&
         flow->state != FLOW_OPENING;
}

INLINE void translate_request(const struct match *match, bool short_cut, struct translation *out) {
  const struct flow *flow = match->flow;
  const struct backend *backend = &flow->connection.backend;
  bool to_inner = match->role == ROLE_OWNER && match->owner.side == SIDE_INGRESS && !short_cut;
  set_destination(&out->to, &backend->address, backend->port);
  if (to_inner)
    set_source(&out->to, &match->owner.source, flow->inner_port);
  else
    set_source(&out->to, &flow->connection.wire_source, flow->wire_port);

  out->ifindex = 0;
  if (!(flow->flags & FLOW_FROM_NODE))
    out->exit = short_cut ? EXIT_SHORT_CUT : EXIT_ONWARD;
  else if (flow->flags & FLOW_TO_NODE)
    out->exit = EXIT_NODE;
  else
    out->exit = short_cut ? EXIT_SHORT_CUT : EXIT_REROUTE;
}

INLINE void translate_reply(const struct match *match, const struct tuple *key, bool short_cut,
                            struct translation *out) {
  const struct flow *flow = match->flow;
  bool to_inner = match->role == ROLE_WIRE_REPLY && match->owner.side == SIDE_INGRESS && !short_cut;
  if (to_inner) {
    set_source(&out->to, &key->source, key->source_port);
    set_destination(&out->to, &match->owner.source, flow->inner_port);
  } else {
    set_reply(&out->to, &match->owner, key->side);
  }

  out->ifindex = flow->arrival_ifindex;
  if (flow->flags & FLOW_FROM_NODE)
    out->exit = EXIT_NODE;
  else if (short_cut)
    out->exit = EXIT_SHORT_CUT;
  else
    out->exit = !to_inner && (flow->flags & FLOW_FROM_UPLINK) ? EXIT_VIA_DEVICE : EXIT_ONWARD;
}

INLINE void translate(const struct match *match, const struct tuple *key, bool short_cut,
                      instant at, struct translation *out) {
  out->to.protocol = key->protocol;
  if (short_cut) {
    out->hop = match->entry->hop;
    // No packet is known to fit a hop that is out of date.
    if (at > out->hop.looked_up + HOP_LIFETIME)
      out->hop.length = 0;
  }
  if (match->role == ROLE_OWNER || match->role == ROLE_INNER)
    translate_request(match, short_cut, out);
  else
    translate_reply(match, key, short_cut, out);
}

// A packet may meet its flow at two hooks. It is tracked at one: a request where it first arrives,
// and a reply where it gets the frontend's address back.
INLINE void track_match(const struct match *match, const struct packet *packet, bool short_cut,
                        __u32 ifindex, instant at) {
  struct flow *flow = match->flow;
  bool at_other_hook =
      match->role == ROLE_INNER ||
      (match->role == ROLE_WIRE_REPLY && match->owner.side == SIDE_INGRESS && !short_cut);
  if (at_other_hook || (flow->flags & FLOW_RETIRED))
    return;
  if (match->role == ROLE_OWNER)
    flow->arrival_ifindex = ifindex;
  enum end from = match->role == ROLE_OWNER ? CLIENT : BACKEND;
  enum flow_state before = flow->state;
  track_packet(flow, packet, from, at);
  if (flow->flags & (FLOW_IS_LOAD | FLOW_WATCHED))
    track_backend(flow, &match->owner, packet, from, before);
  save_flow(&match->owner, flow);
}

// Whether an ICMP error that has this match says that the backend cannot take the flow.
INLINE bool is_refusal(const struct match *match) {
  return (match->flow->flags & (FLOW_WATCHED | FLOW_RETIRED)) == FLOW_WATCHED &&
         match->flow->state == FLOW_OPENING && match->role >= ROLE_INNER_REPLY;
}

enum following {
  FOLLOW_TRANSLATED,
  FOLLOW_UNKNOWN,
  // The packet matches a flow, but should get a new one.
  FOLLOW_OUTLIVED,
  // The flow is to be masqueraded, and has no source on the wire yet.
  FOLLOW_NEEDS_SOURCE,
  // Netfilter translates this UDP flow, if conntrack still has it.
  FOLLOW_UNCONFIRMED,
};

enum follow_mode {
  // Only translate. Without this, the packet also counts towards its flow's state.
  JUST_LOOK = 1 << 0,
  // The flow was made for this very packet.
  JUST_OPENED = 1 << 1,
  THROUGH_STACK = 1 << 2,
  ONLY_WIRE_REPLIES = 1 << 3,
};

// Once answered, a busy flow asks conntrack only once in each tick of the clock.
INLINE bool needs_confirming(const struct match *match, instant at) {
  return match->owner.protocol == PROTOCOL_UDP && match->owner.side == SIDE_INGRESS &&
         (match->flow->state == FLOW_OPENING || match->flow->seen != at);
}

SUBPROGRAM int follow_flow(const struct packet *packet, struct translation *out, __u32 ifindex,
                           enum follow_mode mode) {
  struct match match;
  if (!packet || !out || !match_flow(&packet->tuple, &match) ||
      ((mode & ONLY_WIRE_REPLIES) && match.role != ROLE_WIRE_REPLY))
    return FOLLOW_UNKNOWN;
  bool may_restart = match.role == ROLE_OWNER && !(mode & (JUST_LOOK | JUST_OPENED));
  if (may_restart && outlives_flow(match.flow, packet))
    return FOLLOW_OUTLIVED;
  if (match.role == ROLE_INNER && !match.flow->wire_port)
    return FOLLOW_NEEDS_SOURCE;

  bool short_cut = !(mode & THROUGH_STACK) && may_take_short_cut(&match, &packet->tuple);
  instant at = now_cheaply();
  if (!(match.flow->flags & FLOW_NETFILTER))
    translate(&match, &packet->tuple, short_cut, at, out);
  else if (may_restart && needs_confirming(&match, at))
    return FOLLOW_UNCONFIRMED;
  if (!match_holds(&match, &packet->tuple)) {
    out->exit = EXIT_UNTOUCHED;
    return FOLLOW_UNKNOWN;
  }
  if (!(mode & JUST_LOOK))
    track_match(&match, packet, short_cut, ifindex, at);
  else if (packet->quoted && is_refusal(&match))
    note_refusal(&match.flow->connection, &match.owner.source);
  return FOLLOW_TRANSLATED;
}

INLINE enum following follow_if_known(const struct packet *packet, struct translation *out,
                                      __u32 ifindex, enum follow_mode mode) {
  return may_have_flow(&packet->tuple) ? follow_flow(packet, out, ifindex, mode) : FOLLOW_UNKNOWN;
}

// The answers to the node's own flows are keyed for ingress, but a backend on the node itself sends
// them out through loopback.
INLINE enum following follow_on_device(struct packet *packet, struct translation *out,
                                       __u32 ifindex, enum follow_mode mode) {
  enum following result = follow_if_known(packet, out, ifindex, mode);
  if (result != FOLLOW_UNKNOWN || ifindex != LOOPBACK_IFINDEX)
    return result;
  packet->tuple.side = SIDE_INGRESS;
  result = follow_if_known(packet, out, ifindex, mode | ONLY_WIRE_REPLIES);
  packet->tuple.side = SIDE_EGRESS;
  return result;
}
