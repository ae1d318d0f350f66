// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// Finds a packet's flow, tracks it, and says how to translate the packet.
#pragma once

#include "../flow/migration.h"
#include "../flow/track.h"
#include "uplink.h"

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
  // Do not send it past the stack, which must fragment it or answer it.
  THROUGH_STACK = 1 << 2,
  ONLY_WIRE_REPLIES = 1 << 3,
  // The frame is addressed to another host, so it asks for no Service of ours.
  PASSING_THROUGH = 1 << 4,
};

// The node's own flows have passed OUTPUT already. In FORWARD, stock rule sets would drop or
// rewrite them.
INLINE enum exit exit_for_node_flow(const struct flow *flow, enum role role,
                                    enum follow_mode mode) {
  if (role != ROLE_CLIENT)
    return flow->flags & FLOW_DEVICE_BOUND ? EXIT_ONWARD : EXIT_NODE;
  if (flow->flags & FLOW_TO_NODE)
    return EXIT_NODE;
  return mode & THROUGH_STACK ? EXIT_REROUTE : EXIT_DIRECT;
}

// `to_inner` says that the packet will meet the flow again at egress, and gets the inner tuple
// here.
INLINE void translate(const struct flow *flow, enum role role, bool to_inner, struct tuple *to) {
  const struct backend *backend = &flow->backend;
  to->protocol = flow->protocol;
  if (role <= ROLE_INNER) {
    set_source(to, to_inner ? &flow->client : &flow->wire_source,
               to_inner ? flow->inner_port : flow->wire_port);
    set_destination(to, &backend->address, backend->port);
  } else {
    set_source(to, to_inner ? &backend->address : &flow->destination,
               to_inner ? backend->port : flow->destination_port);
    set_destination(to, &flow->client, to_inner ? flow->inner_port : flow->client_port);
  }
}

// The source is chosen after the flow is published, so it may be read only after its key.
INLINE bool has_wire_source(const struct flow *flow) {
  bool has_key = flow->keys & 1 << ROLE_WIRE_REPLY;
  memory_fence();
  return has_key;
}

// Once answered, a busy flow asks conntrack only once in each tick of the clock.
INLINE bool needs_confirming(const struct flow *flow, flow_time at) {
  return flow->protocol == PROTOCOL_UDP && flow->side == SIDE_INGRESS &&
         (flow->state == FLOW_OPENING || flow->seen != at);
}

// Whether to drop a backend's refusal, so that the client repeats its SYN and gets another backend.
// After LONGEST_SEARCH_MS the client is told.
INLINE bool hides_failure(struct flow *flow, const struct packet *packet) {
  enum { LONGEST_SEARCH_MS = 5000 };
  bool wanted = packet->failure == FAILURE_UNREACHABLE || (flow->flags & FLOW_WATCHED);
  if (!wanted || flow->protocol == PROTOCOL_UDP || !(flow->flags & FLOW_CAN_MOVE) ||
      milliseconds_since(flow->opened) > LONGEST_SEARCH_MS)
    return false;
  set_flag(flow, FLOW_FAILED);
  return true;
}

// For a reset or an ICMP error from the side of a backend that has not answered. Returns whether
// to drop it.
SUBPROGRAM int note_failure(struct flow *flow, const struct packet *packet) {
  if (!flow || !packet)
    return false;
  count_event(flow, packet->failure == FAILURE_REFUSED ? EVENT_REFUSAL : EVENT_NO_ANSWER);
  if (flow->flags & FLOW_WATCHED)
    note_refusal(flow);
  if (!hides_failure(flow, packet))
    return false;
  report(OUTCOME_DROP_BACKEND_FAILED, &packet->tuple, flow->id, &flow->backend);
  return true;
}

SUBPROGRAM int follow_flow(const struct packet *packet, struct translation *out,
                           enum follow_mode mode) {
  if (!packet || !out)
    return FOLLOW_UNKNOWN;
  flow_ref ref = search_index(&packet->tuple, 0);
  struct flow *flow = flow_of(ref);
  enum role role = role_of(ref);
  if (!flow || ((mode & ONLY_WIRE_REPLIES) && role != ROLE_WIRE_REPLY) ||
      ((mode & PASSING_THROUGH) && role == ROLE_CLIENT && flow->id))
    return FOLLOW_UNKNOWN;
  bool may_restart = role == ROLE_CLIENT && !(mode & (JUST_LOOK | JUST_OPENED));
  if (may_restart && outlives_flow(flow, packet))
    return FOLLOW_OUTLIVED;
  if (role == ROLE_INNER && !has_wire_source(flow))
    return FOLLOW_NEEDS_SOURCE;

  enum flow_flags flags = flow->flags;
  if ((flags & FLOW_CUT) && may_restart && !packet->fragment &&
      (packet->signals & (SIGNAL_ACK | SIGNAL_RST)) == SIGNAL_ACK) {
    report(OUTCOME_DROP_BACKEND_REMOVED, &packet->tuple, flow->id, &flow->backend);
    out->exit = EXIT_RESET;
    return FOLLOW_TRANSLATED;
  }
  bool arriving = packet->tuple.side == SIDE_INGRESS && flow->side == SIDE_INGRESS;
  bool steers =
      role == ROLE_INNER_REPLY && (flags & FLOW_STEERS_REPLIES) && !(mode & THROUGH_STACK);
  flow_time at = flow_now();
  if (options.has_bpf_nat && !(flags & FLOW_NETFILTER)) {
    translate(flow, role, arriving, &out->to);
    if (flags & FLOW_FROM_NODE)
      out->exit = exit_for_node_flow(flow, role, mode);
    else
      out->exit = steers ? EXIT_STEER : EXIT_ONWARD;
  } else if (may_restart && needs_confirming(flow, at)) {
    return FOLLOW_UNCONFIRMED;
  }
  if (!is_same_flow(flow, version_in(ref))) {
    out->exit = EXIT_UNTOUCHED;
    return FOLLOW_UNKNOWN;
  }

  // A packet may meet its flow at two hooks. It is tracked at one: a request where it first
  // arrives, and a reply where it gets the frontend's address back.
  if (role == ROLE_INNER || (role == ROLE_WIRE_REPLY && arriving) || (flags & FLOW_RETIRED))
    return FOLLOW_TRANSLATED;
  if (packet->failure && role != ROLE_CLIENT && flow->state == FLOW_OPENING &&
      note_failure(flow, packet))
    out->exit = EXIT_DROP;
  else if (!(mode & JUST_LOOK))
    track_packet(flow, packet, role == ROLE_CLIENT ? CLIENT : BACKEND, at);
  return FOLLOW_TRANSLATED;
}

INLINE enum following follow_if_known(const struct packet *packet, struct translation *out,
                                      enum follow_mode mode) {
  const struct tuple *key = &packet->tuple;
  import_if_needed(key);
  return has_keys_between(&key->source, &key->destination, key->side)
             ? follow_flow(packet, out, mode)
             : FOLLOW_UNKNOWN;
}

// The answers to the node's own flows are keyed for ingress, but a backend on the node itself sends
// them out through loopback.
INLINE enum following follow_on_device(struct __sk_buff *skb, struct packet *packet,
                                       struct translation *out, enum follow_mode mode) {
  enum following result = follow_if_known(packet, out, mode);
  if (options.has_bpf_nat && out->exit == EXIT_STEER)
    steer_reply(skb, packet, out);
  if (result != FOLLOW_UNKNOWN || skb->ifindex != LOOPBACK_IFINDEX)
    return result;
  packet->tuple.side = SIDE_INGRESS;
  result = follow_if_known(packet, out, mode | ONLY_WIRE_REPLIES);
  packet->tuple.side = SIDE_EGRESS;
  return result;
}
