// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// The maps that user space reads or writes. Those that only one part of the datapath uses stand
// in that part's file. All are pinned, and kept across upgrades.
#pragma once

#include <linux/bpf.h>

#include <bpf/bpf_helpers.h>

#include "layout.h"

#define MAP(name, kind, key_type, value_type, entries, flags)                                      \
  struct {                                                                                         \
    __uint(type, BPF_MAP_TYPE_##kind);                                                             \
    __type(key, key_type);                                                                         \
    __type(value, value_type);                                                                     \
    __uint(max_entries, entries);                                                                  \
    __uint(map_flags, flags);                                                                      \
  } name SEC(".maps")

// Set by the loader.
const volatile struct load_options {
  __u32 max_flows;
  // The size of a value in `previous_flows` while flows move to a new table; otherwise zero.
  __u32 previous_flow_size;
  // Whether the kernel offers bpf_skb_ct_lookup.
  __u32 has_conntrack;
} options = {.max_flows = 1024};

// Service tables. These are starting sizes: the agent replaces a table that is filling up.
MAP(services, HASH, struct frontend_key, struct frontend, 1 << 14, BPF_F_NO_PREALLOC);
MAP(ports, HASH, struct port_key, struct port, 1 << 14, BPF_F_NO_PREALLOC);
MAP(backends, HASH, struct slot_key, struct slot, 1 << 16, BPF_F_NO_PREALLOC);
MAP(members, HASH, struct member_key, struct member, 1 << 14, BPF_F_NO_PREALLOC);
// The agent adds one after it removes members, so that a UDP flow need not look each time.
MAP(member_removals, ARRAY, __u32, struct counter, 1, 0);
MAP(schedules, HASH, struct schedule_key, struct schedule_page, 1 << 12, BPF_F_NO_PREALLOC);
MAP(source_ranges, LPM_TRIE, struct range_key, struct range, 1 << 20, BPF_F_NO_PREALLOC);
MAP(tags, HASH, struct member_key, struct tag, 1 << 10, BPF_F_NO_PREALLOC);
MAP(names, HASH, struct port_key, struct port_name, 1 << 14, BPF_F_NO_PREALLOC);

// The node.
MAP(addresses, HASH, struct address, struct local_address, 1 << 14, BPF_F_NO_PREALLOC);
MAP(devices, HASH, struct device_key, struct device, 1 << 14, BPF_F_NO_PREALLOC);
MAP(settings, ARRAY, __u32, struct settings, 1, 0);
MAP(heartbeat, ARRAY, __u32, struct moment, 1, 0);

// The flow table: these four are only ever replaced together. Two are sized from `max_flows`.
MAP(flows, HASH, struct tuple, struct flow, 1024 * TUPLES_PER_FLOW, BPF_F_NO_PREALLOC);
MAP(flow_census, ARRAY, __u32, struct flow_census, 1, 0);
// How many keys of `flows` there are for each hash of a side and two addresses.
MAP(flow_pairs, ARRAY, __u32, struct counter, 1 << FLOW_PAIR_BITS, 0);
struct {
  __uint(type, BPF_MAP_TYPE_QUEUE);
  __type(value, struct tuple);
  __uint(max_entries, 1024 + FLOW_QUEUE_SLACK);
} flow_queue SEC(".maps");

// The table being replaced. It is pinned only while `previous_flow_size` is set.
MAP(previous_flows, HASH, struct tuple, struct flow, 1, BPF_F_NO_PREALLOC);

MAP(affinity, LRU_HASH, struct affinity_key, struct affinity, 1 << 16, 0);
MAP(traffic, LRU_HASH, struct member_key, struct traffic, 1 << 14, 0);
MAP(backend_states, LRU_HASH, struct member_key, struct backend_state, 1 << 14, 0);
MAP(counters, PERCPU_ARRAY, __u32, struct counter, OUTCOME_COUNT, 0);

// Events are sent until this moment, which a reader keeps moving ahead while it lives.
MAP(trace_until, ARRAY, __u32, struct moment, 1, 0);
struct {
  __uint(type, BPF_MAP_TYPE_RINGBUF);
  __uint(max_entries, 1 << 18);
} trace_events SEC(".maps");

// Puts into the BTF the types that no map mentions.
const volatile struct exported_types {
  enum constants constants;
  enum seal_constants seal_constants;
  enum tag_bits tag_bits;
  enum family family;
  struct trace_event trace_event;
} exported_types = {};
