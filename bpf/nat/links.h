// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// The tuples of a flow, and the links that lead from them to its owner.
//
//                       ingress                  egress
//   client's tuple  --- OWNER -------->  inner  --- INNER ------->  wire
//                   <-- INNER_REPLY ---         <-- WIRE_REPLY ---
//                       egress                   ingress
//
// A flow that is not masqueraded has only the left half. A flow that begins at egress has no inner
// tuple: its owner leads straight to the wire, and WIRE_REPLY straight back.
#pragma once

#include "../report.h"
#include "../select/backend_state.h"
#include "table.h"

INLINE bool has_link(const struct tuple *owner, const struct flow *flow, enum role role) {
  if (flow->flags & FLOW_NETFILTER)
    return role == ROLE_INNER_REPLY;
  if (role == ROLE_WIRE_REPLY)
    return flow->wire_port;
  return owner->side == SIDE_INGRESS && (role == ROLE_INNER_REPLY || flow->flags & FLOW_MASQUERADE);
}

INLINE void set_link_key(struct tuple *key, const struct tuple *owner, const struct flow *flow,
                         enum role role) {
  const struct backend *backend = &flow->connection.backend;
  if (flow->flags & FLOW_NETFILTER) {
    set_reply(key, owner, owner->side == SIDE_INGRESS ? SIDE_EGRESS : SIDE_INGRESS);
    return;
  }
  if (role == ROLE_INNER) {
    set_source(key, &owner->source, flow->inner_port);
    set_destination(key, &backend->address, backend->port);
  } else {
    set_source(key, &backend->address, backend->port);
    if (role == ROLE_INNER_REPLY)
      set_destination(key, &owner->source, flow->inner_port);
    else
      set_destination(key, &flow->connection.wire_source, flow->wire_port);
  }
  key->protocol = owner->protocol;
  key->side = role == ROLE_WIRE_REPLY ? SIDE_INGRESS : SIDE_EGRESS;
  key->pad = 0;
}

// Leaves the link in place for a while, able to translate without its owner.
INLINE bool retire_link(struct tuple *key, const struct flow *flow) {
  struct flow *link = find_flow(key);
  if (!link || !table_has_room())
    return false;
  link->flags = flow->flags | FLOW_RETIRED;
  link->seen = now();
  save_flow(key, link);
  return issue_ticket(key, 0);
}

SUBPROGRAM int remove_link(const struct tuple *owner, const struct flow *flow, enum role role,
                           bool retire) {
  if (!owner || !flow || !has_link(owner, flow, role))
    return 0;
  struct tuple key;
  set_link_key(&key, owner, flow, role);
  if (!retire || !retire_link(&key, flow))
    delete_flow(&key);
  return 0;
}

// With `keep_answers`, replies that the backend has already sent still reach the client.
INLINE void remove_links(const struct tuple *owner, const struct flow *flow, bool keep_answers) {
  remove_link(owner, flow, ROLE_INNER, false);
  remove_link(owner, flow, ROLE_INNER_REPLY, keep_answers);
  remove_link(owner, flow, ROLE_WIRE_REPLY, keep_answers);
}

// Moves what a flow has carried so far into its backend's totals.
INLINE void count_traffic(struct connection *connection) {
  if (!connection->id || !connection->uncounted)
    return;
  __u64 carried = __sync_lock_test_and_set(&connection->uncounted, 0);
  add_traffic(connection->id, &connection->backend, !connection->counted, carried, 0);
  connection->counted = true;
}

// Removes a flow whole. `copy` receives it, since the element is another flow's once deleted.
INLINE bool remove_flow(const struct tuple *owner, struct flow *copy, bool keep_answers) {
  const struct flow *flow = find_flow(owner);
  if (!flow)
    return false;
  *copy = *flow;
  if (copy->role != ROLE_OWNER || !still_under(flow, owner) || !delete_flow(owner))
    return false;
  count_traffic(&copy->connection);
  release_load(copy);
  remove_links(owner, copy, keep_answers);
  return true;
}
