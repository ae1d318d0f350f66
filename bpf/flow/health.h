// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// Counts how each backend's connections begin and end.
#pragma once

#include "../select/member.h"
#include "table.h"

enum health_event { EVENT_ANSWER, EVENT_REFUSAL, EVENT_NO_ANSWER, EVENT_RESET };

static const struct backend_health blank_backend_health;

INLINE __u32 microseconds_now(void) { return bpf_ktime_get_ns() / 1000; }

INLINE void count_handshake(struct backend_health *health, __u32 microseconds) {
  __u64 bucket = 0;
  while (bucket < HANDSHAKE_BUCKETS - 1 && microseconds > (__u64)FIRST_HANDSHAKE_BOUND_US
                                                              << 2 * bucket)
    bucket++;
  __sync_fetch_and_add(&health->handshakes[bucket], 1);
  __sync_fetch_and_add(&health->handshake_microseconds, microseconds);
}

// A connection fails at most once for each backend, however often it repeats its SYN.
SUBPROGRAM int count_event(struct flow *flow, enum health_event event) {
  if (!flow || !flow->id || (event != EVENT_ANSWER && (flow->flags & FLOW_FAILURE_COUNTED)))
    return 0;
  struct member_key key = member_key_of(flow->id, &flow->backend);
  struct backend_health *health = bpf_map_lookup_elem(&backend_health, &key);
  if (!health) {
    bpf_map_update_elem(&backend_health, &key, &blank_backend_health, BPF_NOEXIST);
    health = bpf_map_lookup_elem(&backend_health, &key);
  }
  if (!health)
    return 0;
  if (event == EVENT_ANSWER) {
    count_handshake(health, microseconds_now() - flow->syn_microseconds);
    return 0;
  }
  set_flag(flow, FLOW_FAILURE_COUNTED);
  if (event == EVENT_REFUSAL)
    __sync_fetch_and_add(&health->refusals, 1);
  else if (event == EVENT_NO_ANSWER)
    __sync_fetch_and_add(&health->unanswered, 1);
  else
    __sync_fetch_and_add(&health->resets, 1);
  return 0;
}
