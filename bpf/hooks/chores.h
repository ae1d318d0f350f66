// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// Programs that are attached to nothing: the loader runs each once. Zero means success.
#pragma once

#include "../flow/expire.h"

SEC("tc") int start_expiry(struct __sk_buff *skb __attribute__((unused))) {
  return (int)arm_expiry();
}

INLINE void adopt_flow(const struct tuple *owner) {
  const struct flow *flow = find_flow(owner);
  if (!flow)
    return;
  for (enum role role = ROLE_INNER; role <= ROLE_WIRE_REPLY; role++) {
    struct tuple key;
    set_link_key(&key, owner, flow, role);
    if (has_link(owner, flow, role))
      read_through(&key);
  }
}

static long adopt_entry(void *map __attribute__((unused)), const struct tuple *key,
                        const struct flow *entry, void *context __attribute__((unused))) {
  struct tuple owner = *key;
  if (entry->role == ROLE_OWNER)
    adopt_flow(&owner);
  return 0;
}

// Run once every hook writes to both tables: brings over the flows that no packet has touched, and
// makes the new table the truth.
SEC("tc") int adopt_flows(struct __sk_buff *skb __attribute__((unused))) {
  struct flow_census *census = get_census();
  if (!census ||
      (is_migrating() && bpf_for_each_map_elem(&previous_flows, adopt_entry, NULL, 0) < 0))
    return -1;
  census->adopted = true;
  return 0;
}
