// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// What the datapath learns about a backend, for the Services that ask: its load and its health.
#pragma once

#include "member.h"

INLINE struct backend_state *find_backend_state(port_id id, const struct backend *backend) {
  struct member_key key = member_key_of(id, backend);
  return bpf_map_lookup_elem(&backend_states, &key);
}

static const struct backend_state blank_backend_state;

INLINE struct backend_state *get_backend_state(port_id id, const struct backend *backend) {
  struct member_key key = member_key_of(id, backend);
  struct backend_state *state = bpf_map_lookup_elem(&backend_states, &key);
  if (state)
    return state;
  bpf_map_update_elem(&backend_states, &key, &blank_backend_state, BPF_NOEXIST);
  return bpf_map_lookup_elem(&backend_states, &key);
}

SUBPROGRAM int add_load(port_id id, const struct backend *backend, int change) {
  struct backend_state *state = backend ? get_backend_state(id, backend) : NULL;
  // The state may have been evicted, and made anew, since the flow was counted. A count that stayed
  // below zero would look so large that its backend was never picked again.
  if (state && (int)__sync_fetch_and_add(&state->connections, change) <= 0 && change < 0)
    __sync_fetch_and_sub(&state->connections, change);
  return 0;
}

// A flow stops counting as load when it closes or is removed, whichever comes first.
INLINE void release_load(struct flow *flow) {
  if ((flow->flags & FLOW_IS_LOAD) &&
      (__sync_fetch_and_and((word32 *)&flow->flags, ~FLOW_IS_LOAD) & FLOW_IS_LOAD))
    add_load(flow->id, &flow->backend, -1);
}
