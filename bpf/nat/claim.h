// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// Claims a flow's tuples. Sockets, netfilter and other flows all make tuples that may equal ours;
// whichever flow comes second gets another source port.
#pragma once

#include "../select/frontend.h"
#include "kernel.h"
#include "links.h"

enum { PORT_ATTEMPTS = 64, LOWEST_PORT = 1024 };

// Working space for making a flow, which does not fit on the stack beside a parsed packet.
struct flow_scratch {
  struct request request;
  struct tuple owner;
  struct flow flow;
  struct flow link;
  // The flow that the new one replaces, or one being evicted for it.
  struct flow removed;
  struct tuple key;
  struct tuple other_key;
  struct frontend other_frontend;
  struct conntrack_entry entry;
  // The id of the client's network namespace, if it is a pod of this node; otherwise negative.
  __s32 client_netns;
  bool replaces;
};

MAP(scratch_flow, PERCPU_ARRAY, __u32, struct flow_scratch, 1, 0);

INLINE struct flow_scratch *get_flow_scratch(void) { return array_element(&scratch_flow, 0); }

INLINE __be16 random_port(void) {
  return bpf_htons(LOWEST_PORT + bpf_get_prandom_u32() % (0x10000 - LOWEST_PORT));
}

INLINE bool insert_link(struct flow_scratch *scratch, const struct tuple *key, enum role role) {
  scratch->link.role = role;
  scratch->link.flags = 0;
  scratch->link.seen = scratch->flow.seen;
  scratch->link.arrival_ifindex = scratch->flow.arrival_ifindex;
  scratch->link.inner_port = scratch->flow.inner_port;
  scratch->link.owner = scratch->owner;
  return insert_flow(key, &scratch->link);
}

// Conntrack may be off, or blind to bridged traffic; the sockets at either end are the other clue.
INLINE bool kernel_uses_inner(struct __sk_buff *skb, const struct flow_scratch *scratch,
                              const struct tuple *inner, const struct tuple *reply) {
  return conntrack_use(skb, inner, NULL) != CONNTRACK_NONE ||
         (scratch->client_netns >= 0 &&
          socket_use(skb, reply, scratch->client_netns) == SOCKET_CONNECTED) ||
         ((scratch->flow.flags & FLOW_TO_NODE) &&
          socket_use(skb, inner, BPF_F_CURRENT_NETNS) == SOCKET_CONNECTED);
}

SUBPROGRAM int try_inner_port(struct __sk_buff *skb, bool ask_kernel) {
  struct flow_scratch *scratch = get_flow_scratch();
  if (!scratch)
    return false;
  struct tuple *inner = &scratch->key, *reply = &scratch->other_key;
  set_link_key(inner, &scratch->owner, &scratch->flow, ROLE_INNER);
  set_link_key(reply, &scratch->owner, &scratch->flow, ROLE_INNER_REPLY);
  if ((ask_kernel && kernel_uses_inner(skb, scratch, inner, reply)) ||
      !insert_link(scratch, reply, ROLE_INNER_REPLY))
    return false;
  // Even with no link of our own there, our requests must not pass for another flow's replies.
  if (scratch->flow.flags & FLOW_MASQUERADE ? insert_link(scratch, inner, ROLE_INNER)
                                            : !find_rare_flow(inner))
    return true;
  delete_flow(reply);
  return false;
}

// Keeps the flow's `inner_port` if that is free. `is_ours` says that whatever the kernel knows
// under that port is this client's own connection.
INLINE bool claim_inner(struct __sk_buff *skb, struct flow_scratch *scratch, bool is_ours) {
  for (int attempt = 0; attempt < PORT_ATTEMPTS; attempt++) {
    if (try_inner_port(skb, attempt > 0 || !is_ours))
      return true;
    scratch->flow.inner_port = random_port();
  }
  return false;
}

SUBPROGRAM int try_wire_port(struct __sk_buff *skb) {
  struct flow_scratch *scratch = get_flow_scratch();
  if (!scratch)
    return false;
  struct tuple *reply = &scratch->key;
  scratch->flow.wire_port = random_port();
  set_link_key(reply, &scratch->owner, &scratch->flow, ROLE_WIRE_REPLY);
  // A listener on the port is no clash in TCP, where a SYN is told from a reply.
  enum socket_use harmless = reply->protocol == PROTOCOL_TCP ? SOCKET_BOUND : SOCKET_NONE;
  return conntrack_use(skb, reply, NULL) == CONNTRACK_NONE &&
         socket_use(skb, reply, BPF_F_CURRENT_NETNS) <= (int)harmless &&
         find_frontend(reply, ORIGIN_NODE, &scratch->other_frontend) == READ_ABSENT &&
         insert_link(scratch, reply, ROLE_WIRE_REPLY);
}

// Finds a port to go with the flow's `wire_source`.
INLINE bool claim_wire(struct __sk_buff *skb) {
  for (int attempt = 0; attempt < PORT_ATTEMPTS; attempt++)
    if (try_wire_port(skb))
      return true;
  return false;
}

// Whether replies to a packet that belongs to no flow would be taken for a flow's.
INLINE bool clashes_with_flow(const struct tuple *tuple, struct tuple *spare) {
  bool ingress = tuple->side == SIDE_INGRESS;
  set_reply(spare, tuple, ingress ? SIDE_EGRESS : SIDE_INGRESS);
  const struct flow *other = find_rare_flow(spare);
  if (!other || ingress)
    return other && other->role == ROLE_INNER_REPLY;
  return other->role == ROLE_WIRE_REPLY || (other->role == ROLE_OWNER && other->connection.id);
}
