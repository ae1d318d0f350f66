// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// All that the fast path knows of the flow table.
#pragma once

#include "follow.h"

// Whether a packet that arrives with this tuple belongs to a Service flow that the node forwards.
// `skipping` says that most of the flow's packets will not be seen from now on.
SUBPROGRAM int find_service_flow(const struct tuple *arriving, struct member_key *out,
                                 [[maybe_unused]] bool skipping) {
  struct match match;
  if (!arriving || !out || !may_have_flow(arriving) || !match_flow(arriving, &match))
    return false;
  const struct connection *connection = &match.flow->connection;
  if (!connection->id || (match.flow->flags & (FLOW_FROM_NODE | FLOW_RETIRED)))
    return false;
  *out = member_key_of(connection->id, &connection->backend);
  return true;
}
