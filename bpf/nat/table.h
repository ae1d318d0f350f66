// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// The flow table. Every tuple of every flow is a key in one map, so inserting a key claims it.
//
// While a new table takes over from an old one, some hooks still run programs that know only the
// old one. Until `end_adoption` has run, the old table is therefore the truth: reads come through
// it and writes go to both. A layout may only grow at its end, so the two share a prefix.
#pragma once

#include "pairs.h"

// Five independent multiplications: unlike the Service tables' seal, this one is paid per packet.
INLINE seal seal_of_tuple(const struct tuple *key) {
  const word64 *words = (const word64 *)key;
  return (words[0] * 0x9e3779b97f4a7c15 + words[1] * 0xc2b2ae3d27d4eb4f +
          words[2] * 0x165667b19e3779f9 + words[3] * 0x27d4eb2f165667c5 +
          words[4] * 0x85ebca77c2b2ae63) >>
         32;
}

// Call it after reading from `flow`: false if the element has since been reused for another key.
INLINE bool still_under(const struct flow *flow, const struct tuple *key) {
  barrier();
  return flow->seal == seal_of_tuple(key);
}

INLINE struct flow_census *get_census(void) { return array_element(&flow_census, 0); }

// The queue holds a ticket for each owner and each retired link: its key, with the flow's serial
// number in the padding so that a later flow under the same key is not mistaken for it.
INLINE bool needs_ticket(const struct flow *flow) {
  return flow->role == ROLE_OWNER || (flow->flags & FLOW_RETIRED);
}

INLINE __u8 serial_of(const struct flow *flow) {
  return flow->role == ROLE_OWNER ? flow->connection.serial : 0;
}

INLINE bool push_ticket(struct tuple *key, __u8 serial) {
  key->pad = serial;
  bool pushed = !bpf_map_push_elem(&flow_queue, key, 0);
  key->pad = 0;
  return pushed;
}

INLINE bool issue_ticket(struct tuple *key, __u8 serial) {
  struct flow_census *census = get_census();
  if (!census || !push_ticket(key, serial))
    return false;
  __sync_fetch_and_add(&census->count, 1);
  return true;
}

INLINE bool table_has_room(void) {
  const struct flow_census *census = get_census();
  return census && census->count < options.max_flows;
}

INLINE bool is_migrating(void) {
  if (!options.previous_flow_size)
    return false;
  const struct flow_census *census = get_census();
  return census && !census->adopted;
}

INLINE void copy_shared_prefix(void *to, const void *from) {
  for (__u32 i = 0; i < sizeof(struct flow) / 8 && i < options.previous_flow_size / 8; i++)
    ((word64 *)to)[i] = ((const volatile word64 *)from)[i];
}

// Only these two change which keys the table has, so that `flow_pairs` keeps count.
INLINE bool add_key(const struct tuple *key, const struct flow *flow) {
  count_key(key);
  bool added = !bpf_map_update_elem(&flows, key, flow, BPF_NOEXIST);
  if (!added)
    discount_key(key);
  return added;
}

INLINE bool remove_key(const struct tuple *key) {
  bool removed = !bpf_map_delete_elem(&flows, key);
  if (removed)
    discount_key(key);
  return removed;
}

static const struct flow blank_flow;

SUBPROGRAM int read_through(const struct tuple *wanted) {
  if (!wanted || !options.previous_flow_size)
    return 0;
  struct tuple copy = *wanted, *key = &copy;
  const struct flow *previous = bpf_map_lookup_elem(&previous_flows, key);
  if (!previous)
    return 0;
  bool added = add_key(key, &blank_flow);
  struct flow *flow = bpf_map_lookup_elem(&flows, key);
  if (!flow)
    return 0;
  __u8 serial = serial_of(flow);
  copy_shared_prefix(flow, previous);
  bool is_new = added || serial != serial_of(flow);
  if (is_new && needs_ticket(flow) && !(table_has_room() && issue_ticket(key, serial_of(flow))))
    remove_key(key);
  return 0;
}

INLINE struct flow *find_flow(const struct tuple *key) {
  if (is_migrating())
    read_through(key);
  return bpf_map_lookup_elem(&flows, key);
}

// False means that the table has no key with this side and these addresses.
INLINE bool may_have_flows(const struct address *source, const struct address *destination,
                           enum side side) {
  if (is_migrating())
    return true;
  const volatile struct counter *keys = counter_of_pair(source, destination, side);
  return !keys || keys->count;
}

INLINE bool may_have_flow(const struct tuple *key) {
  return may_have_flows(&key->source, &key->destination, key->side);
}

// For a key that is seldom there.
INLINE const struct flow *find_rare_flow(const struct tuple *key) {
  return may_have_flow(key) ? find_flow(key) : NULL;
}

// Call it after changing a flow in place.
INLINE void save_flow(const struct tuple *key, const struct flow *flow) {
  struct flow *previous = is_migrating() ? bpf_map_lookup_elem(&previous_flows, key) : NULL;
  if (previous)
    copy_shared_prefix(previous, flow);
}

// Fails if the key is taken.
INLINE bool insert_flow(const struct tuple *key, struct flow *flow) {
  flow->seal = seal_of_tuple(key);
  if (is_migrating() && bpf_map_lookup_elem(&previous_flows, key))
    return false;
  if (!add_key(key, flow))
    return false;
  if (is_migrating())
    bpf_map_update_elem(&previous_flows, key, flow, BPF_NOEXIST);
  return true;
}

// Of several CPUs that delete one key, only one is told that it did.
INLINE bool delete_flow(const struct tuple *key) {
  if (is_migrating())
    bpf_map_delete_elem(&previous_flows, key);
  return remove_key(key);
}
