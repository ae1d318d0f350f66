// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// Applies a Service's policies to a new connection, and picks its backend.
#pragma once

#include "affinity.h"

enum choice {
  CHOICE_MADE,
  CHOICE_REFUSED,
  // The Service is gone, or only the packet path can judge this connection.
  CHOICE_NONE,
  // The tables changed while they were being read.
  CHOICE_RETRY,
};

enum { CHOICE_ATTEMPTS = 16 };

INLINE enum scope scope_for(const struct request *request, const struct port *port) {
  if (request->frontend.kind == FRONTEND_CLUSTER_IP)
    return port->flags & PORT_INTERNAL_LOCAL ? SCOPE_LOCAL : SCOPE_CLUSTER;
  // From inside the cluster, an external address reaches any node, as it would through a balancer.
  bool local = (port->flags & PORT_EXTERNAL_LOCAL) && request->origin == ORIGIN_OUTSIDE;
  return local ? SCOPE_LOCAL : SCOPE_CLUSTER;
}

INLINE bool needs_masquerade(const struct request *request, const struct port *port) {
  // Otherwise a pod that reached itself would answer itself directly.
  if (same_address(&request->tuple.source, &request->backend.address))
    return true;
  if (request->frontend.kind != FRONTEND_CLUSTER_IP)
    return !(port->flags & PORT_EXTERNAL_LOCAL);
  return is_enabled(SETTINGS_MASQUERADE_ALL) ||
         (request->origin != ORIGIN_POD && has_detector(&request->tuple.source));
}

INLINE bool source_is_admitted(const struct request *request) {
  struct range_key key = {.prefix_length = 8 * (sizeof(key.id) + sizeof(key.address)),
                          .id = request->frontend.id,
                          .address = request->tuple.source};
  return bpf_map_lookup_elem(&source_ranges, &key);
}

SUBPROGRAM int pick_at_random(struct request *request, enum scope scope, __u32 size) {
  if (!request || !size)
    return false;
  struct slot_key key = {request->frontend.id, scope, bpf_get_prandom_u32() % size};
  struct slot slot = {};
  if (READ_SEALED(&backends, &key, &slot) != READ_WHOLE)
    return false;
  if (size > 1 && is_backend(&request->backend, &slot.backend.address, slot.backend.port)) {
    key.index = (key.index + 1 + bpf_get_prandom_u32() % (size - 1)) % size;
    if (READ_SEALED(&backends, &key, &slot) != READ_WHOLE)
      return false;
  }
  request->backend = slot.backend;
  return true;
}

INLINE enum choice refuse(struct request *request, enum outcome reason) {
  request->refusal = reason;
  return CHOICE_REFUSED;
}

SUBPROGRAM int try_to_choose(struct request *request) {
  if (!request)
    return CHOICE_NONE;
  struct port_key key = {request->frontend.id};
  struct port port = {};
  if (READ_SEALED(&ports, &key, &port) != READ_WHOLE)
    return CHOICE_RETRY;
  if (!port.cluster_count)
    return refuse(request, OUTCOME_DROP_NO_ENDPOINTS);

  if (request->frontend.kind == FRONTEND_LOAD_BALANCER && (port.flags & PORT_SOURCE_RANGES)) {
    if (request->from_socket)
      return CHOICE_NONE;
    if (!source_is_admitted(request))
      return refuse(request, OUTCOME_DROP_SOURCE_RANGE);
  }

  enum scope scope = scope_for(request, &port);
  __u32 size = scope == SCOPE_LOCAL ? port.local_count : port.cluster_count;
  if (!size)
    return refuse(request, OUTCOME_DROP_NO_LOCAL_ENDPOINTS);
  bool recalled = port.affinity_seconds && recall_backend(request, scope, port.affinity_seconds);
  if (!recalled && !pick_at_random(request, scope, size))
    return CHOICE_RETRY;
  if (port.affinity_seconds)
    remember_backend(request);
  request->masquerade = needs_masquerade(request, &port);
  return CHOICE_MADE;
}

// `found` is how the request's frontend was read. Each retry starts again from the frontend.
INLINE enum choice choose_backend(struct request *request, enum reading found) {
  for (int attempt = 0; attempt < CHOICE_ATTEMPTS; attempt++) {
    if (found == READ_ABSENT)
      return CHOICE_NONE;
    enum choice choice = found == READ_WHOLE ? try_to_choose(request) : CHOICE_RETRY;
    if (choice != CHOICE_RETRY)
      return choice;
    found = find_frontend(&request->tuple, request->origin, &request->frontend);
  }
  return refuse(request, OUTCOME_DROP_DAMAGED_TABLE);
}
