// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// What the fast path asks of the flow table.
#pragma once

#include "../select/member.h"
#include "migration.h"

// Whether a packet that arrives with this tuple belongs to a Service flow that the node forwards.
// `skipping` says that from now on most of the flow's packets will pass unseen.
SUBPROGRAM int find_service_flow(const struct tuple *arriving, struct member_key *out,
                                 bool skipping) {
  if (!arriving || !out)
    return false;
  flow_ref ref = find_key(arriving);
  struct flow *flow = flow_of(ref);
  if (!flow || (flow->flags & (FLOW_FROM_NODE | FLOW_RETIRED)))
    return false;
  if (skipping)
    set_flag(flow, FLOW_LIBERAL);
  if (!flow->id)
    return false;
  *out = member_key_of(flow->id, &flow->backend);
  return is_same_flow(flow, version_in(ref));
}
