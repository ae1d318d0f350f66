// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// Tells a Service's traffic from the rest.
#pragma once

#include "../flow/skip.h"
#include "conntrack.h"

// On the backend's node there is no flow, only the destination to go by.
INLINE bool goes_to_local_backend(const struct tuple *tuple) {
  struct frontend_key key = {tuple->destination, tuple->destination_port, tuple->protocol, 0};
  return bpf_map_lookup_elem(&local_backends, &key);
}

// For a packet that comes from another node, or the reverse of one that goes there.
SUBPROGRAM int is_service_traffic(struct __sk_buff *skb, const struct tuple *arriving) {
  if (!arriving)
    return false;
  struct member_key member = {};
  if (goes_to_local_backend(arriving) || find_service_flow(arriving, &member, false))
    return true;
  // The flow table knows an answer that is not masqueraded only as it leaves the node.
  struct tuple leaving = *arriving;
  leaving.side = SIDE_EGRESS;
  if (find_service_flow(&leaving, &member, false))
    return true;
  return is_enabled(SETTINGS_NETFILTER) && conntrack_has(skb, arriving, CONNTRACK_STATUS_DNAT);
}
