// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// The tuples under which a flow is found.
//
//                       ingress                  egress
//   client's tuple  --- CLIENT ------->  inner  --- INNER ------->  wire
//                   <-- INNER_REPLY ---         <-- WIRE_REPLY ---
//                       egress                   ingress
//
// DNAT happens at ingress and SNAT at egress, so the node's stack sees the inner tuple: client to
// backend. A flow without SNAT has only the left half. One that begins at egress has no inner
// tuple: CLIENT leads straight to the wire, and WIRE_REPLY straight back. One that netfilter
// translates has CLIENT and, as INNER_REPLY, its reverse.
#pragma once

#include "../tuple.h"

enum role { ROLE_CLIENT, ROLE_INNER, ROLE_INNER_REPLY, ROLE_WIRE_REPLY, ROLE_COUNT };

enum { REPLY_KEYS = 1 << ROLE_INNER_REPLY | 1 << ROLE_WIRE_REPLY };

INLINE void set_key(struct tuple *key, const struct flow *flow, enum role role) {
  const struct backend *backend = &flow->backend;
  if (role == ROLE_CLIENT) {
    set_source(key, &flow->client, flow->client_port);
    set_destination(key, &flow->destination, flow->destination_port);
    key->side = flow->side;
  } else if (flow->flags & FLOW_NETFILTER) {
    set_source(key, &flow->destination, flow->destination_port);
    set_destination(key, &flow->client, flow->client_port);
    key->side = flow->side ^ 1;
  } else if (role == ROLE_INNER) {
    set_source(key, &flow->client, flow->inner_port);
    set_destination(key, &backend->address, backend->port);
    key->side = SIDE_EGRESS;
  } else if (role == ROLE_INNER_REPLY) {
    set_source(key, &backend->address, backend->port);
    set_destination(key, &flow->client, flow->inner_port);
    key->side = SIDE_EGRESS;
  } else {
    set_source(key, &backend->address, backend->port);
    set_destination(key, &flow->wire_source, flow->wire_port);
    key->side = SIDE_INGRESS;
  }
  key->protocol = flow->protocol;
  key->pad = 0;
}

INLINE void set_client(struct flow *flow, const struct tuple *tuple) {
  flow->client = tuple->source;
  flow->client_port = tuple->source_port;
  flow->destination = tuple->destination;
  flow->destination_port = tuple->destination_port;
  flow->protocol = tuple->protocol;
  flow->side = tuple->side;
}

// The roles that a complete flow has keys for.
INLINE __u8 keys_of(const struct flow *flow) {
  __u8 keys = 1 << ROLE_CLIENT;
  if (flow->flags & FLOW_NETFILTER)
    return keys | 1 << ROLE_INNER_REPLY;
  if (flow->wire_port)
    keys |= 1 << ROLE_WIRE_REPLY;
  if (flow->side == SIDE_INGRESS)
    keys |= 1 << ROLE_INNER_REPLY | (flow->flags & FLOW_MASQUERADE ? 1 << ROLE_INNER : 0);
  return keys;
}

INLINE bool has_key(const struct flow *flow, enum role role, const struct tuple *key) {
  struct tuple own;
  set_key(&own, flow, role);
  __u64 difference = 0;
  for (__u32 i = 0; i < sizeof(own) / sizeof(word64); i++)
    difference |= ((const word64 *)&own)[i] ^ ((const word64 *)key)[i];
  barrier_var(difference);
  return !difference;
}
