// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// A liberal flow cannot check a reset, so a forged reset and SYN could end a live connection. The
// SYN therefore goes to the flow's backend first. That answers with an ACK if it still has the
// connection, and otherwise with a SYN-ACK, which starts the flow again.
#pragma once

#include "../flow/draft.h"

// For a SYN that would replace a flow, once the request has its frontend and origin. The flow stays
// only if the Service's policies allow its backend, and that has not been silent for too long.
SUBPROGRAM int keeps_flow_in_doubt(const struct packet *packet) {
  enum { PATIENCE_MS = 500 };
  struct flow_scratch *scratch = get_flow_scratch();
  if (!packet || !scratch || packet->tuple.protocol != PROTOCOL_TCP)
    return false;
  struct request *request = &scratch->request;
  struct flow *flow = flow_of(find_key(&packet->tuple));
  if (!flow || flow->state == FLOW_OPENING || flow->state == FLOW_CLOSED ||
      (flow->flags & (FLOW_NETFILTER | FLOW_CUT)) || flow->id != request->frontend.id ||
      apply_policy(request) != CHOICE_MADE || !has_slot(flow->id, &flow->backend, request->scope))
    return false;
  if (!(flow->peers[CLIENT].marks & MARK_STRAY_SYN))
    flow->seen = flow_now();
  return milliseconds_since(flow->seen) < PATIENCE_MS;
}
