// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// Programs that are attached to nothing: the loader runs them. Zero means success.
#pragma once

#include <linux/if_ether.h>

#include "../nat/expire.h"

SEC("tc") int start_expiry(struct __sk_buff *skb __attribute__((unused))) {
  return (int)arm_expiry();
}

// `offset` is where the key of its owner is in the packet.
SUBPROGRAM int adopt_flow(struct __sk_buff *skb, __u32 offset) {
  struct tuple owner = {};
  const struct flow *flow =
      bpf_skb_load_bytes(skb, offset, &owner, sizeof(owner)) ? NULL : find_flow(&owner);
  if (!flow)
    return 0;
  for (enum role role = ROLE_INNER; role <= ROLE_WIRE_REPLY; role++) {
    struct tuple key;
    set_link_key(&key, &owner, flow, role);
    if (has_link(&owner, flow, role))
      read_through(&key);
  }
  return 0;
}

// Run these two once every hook writes to both tables. The packet lists the flows to bring over.
SEC("tc") int adopt_flows(struct __sk_buff *skb) {
  for (__u32 nth = 0; nth < FLOWS_ADOPTED_AT_ONCE && is_migrating(); nth++)
    adopt_flow(skb, ETH_HLEN + nth * sizeof(struct tuple));
  return 0;
}

SEC("tc") int end_adoption(struct __sk_buff *skb __attribute__((unused))) {
  struct flow_census *census = get_census();
  if (!census)
    return -1;
  census->adopted = true;
  return 0;
}
