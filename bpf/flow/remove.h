// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// The end of a flow.
#pragma once

#include "../report.h"
#include "../select/backend_state.h"
#include "health.h"
#include "index.h"

// Moves what a flow has carried so far into its backend's totals.
INLINE void count_traffic(struct flow *flow) {
  if (!flow->id || !flow->uncounted)
    return;
  __u64 carried = __sync_lock_test_and_set(&flow->uncounted, 0);
  add_traffic(flow->id, &flow->backend, !(flow->flags & FLOW_COUNTED), carried, 0);
  set_flag(flow, FLOW_COUNTED);
}

// Ends a flow that the caller has locked. With `kept_keys`, it is retired and keeps those.
SUBPROGRAM int end_flow(struct flow *flow, __u32 number, __u32 kept_keys) {
  if (!flow)
    return 0;
  remove_keys(flow, number, ~kept_keys);
  if (flow->state == FLOW_OPENING && flow->protocol != PROTOCOL_UDP)
    count_event(flow, EVENT_NO_ANSWER);
  count_traffic(flow);
  release_load(flow);
  if (!flow->keys)
    return free_record(flow, number);
  set_flag(flow, FLOW_RETIRED);
  if (flow->protocol == PROTOCOL_UDP)
    flow->seen = flow_now();
  unlock_flow(flow);
  return 0;
}
