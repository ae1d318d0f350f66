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
  struct flow_table flows;
  // While flows move to a new table, the one that they come from: `previous_flows` if this has a
  // size, or else `layout1_flows`.
  struct flow_table previous;
  __u32 moves_flows;
  // Whether the kernel offers bpf_skb_ct_lookup.
  __u32 has_conntrack;
  // Whether the CPU may reorder loads, or stores, among themselves. arm64 does; x86 does not.
  __u32 weak_ordering;
  // The verifier skips the code of a feature until the node has needed it.
  __u32 has_dsr;
  __u32 has_bpf_nat;
  // Under lockdown=confidentiality, the kernel refuses a program that could read its memory.
  __u32 is_locked_down;
} options = {};

// Service tables. These are starting sizes: the agent replaces a table that is filling up.
MAP(services, HASH, struct frontend_key, struct frontend, 1 << 13, BPF_F_NO_PREALLOC);
MAP(ports, HASH, struct port_key, struct port, 1 << 13, BPF_F_NO_PREALLOC);
MAP(backends, HASH, struct slot_key, struct slot, 1 << 14, BPF_F_NO_PREALLOC);
MAP(members, HASH, struct member_key, struct member, 1 << 12, BPF_F_NO_PREALLOC);
// The agent adds one after it removes members, so that a UDP flow need not look each time.
MAP(member_removals, ARRAY, __u32, struct counter, 1, 0);
MAP(schedules, HASH, struct schedule_key, struct schedule_page, 1 << 8, BPF_F_NO_PREALLOC);
MAP(source_ranges, LPM_TRIE, struct range_key, struct range, 1 << 20, BPF_F_NO_PREALLOC);
MAP(tags, HASH, struct member_key, struct tag, 1 << 14, BPF_F_NO_PREALLOC);
MAP(names, HASH, struct port_key, struct port_name, 1 << 13, BPF_F_NO_PREALLOC);
// The address of every ClusterIP frontend. The agent derives it from `services`.
MAP(cluster_ips, HASH, struct address, struct present, 1 << 13, BPF_F_NO_PREALLOC);

// The node.
MAP(addresses, HASH, struct address, struct local_address, 1 << 12, BPF_F_NO_PREALLOC);
MAP(devices, HASH, struct device_key, struct device, 1 << 13, BPF_F_NO_PREALLOC);
MAP(subnets, LPM_TRIE, struct subnet_key, struct subnet, 1 << 16, BPF_F_NO_PREALLOC);
MAP(macs, HASH, struct mac_key, struct present, 1 << 10, BPF_F_NO_PREALLOC);
MAP(tcp_timeouts, ARRAY, __u32, struct tcp_timeouts, 1, 0);
MAP(settings, ARRAY, __u32, struct settings, 1, 0);
MAP(failover, ARRAY, __u32, struct failover, 1, 0);
MAP(heartbeat, ARRAY, __u32, struct moment, 1, 0);

// The flow table. These five are only ever replaced together, and the loader sizes the first two.
// A page is allocated when it is first needed. BPF_F_MMAPABLE aligns the buckets to cache lines.
MAP(flows, HASH, __u32, struct flow_page, 1, BPF_F_NO_PREALLOC);
MAP(flow_index, ARRAY, __u32, struct flow_bucket, 1, BPF_F_MMAPABLE);
MAP(flow_allocator, ARRAY, __u32, struct flow_allocator, 1, 0);
// How many keys there are for each hash of a side and two addresses.
MAP(flow_pairs, ARRAY, __u32, struct counter, 1 << FLOW_PAIR_BITS, 0);
MAP(flow_migration, ARRAY, __u32, struct flow_migration, 1, 0);

// The table being replaced, and its programs. These are pinned only while `moves_flows` is set.
MAP(previous_flows, HASH, __u32, struct flow_page, 1, BPF_F_NO_PREALLOC);
MAP(previous_index, ARRAY, __u32, struct flow_bucket, 1, BPF_F_MMAPABLE);
MAP(layout1_flows, HASH, struct tuple, struct layout1_flow, 1, BPF_F_NO_PREALLOC);
MAP(previous_programs, PROG_ARRAY, __u32, __u32, PREVIOUS_EGRESS_RAW + 1, 0);

// An LRU map takes all its memory at once, so these start small. The agent enlarges them when
// Services need them: see src/datapath/loader/map-sizes.ts.
MAP(affinity, LRU_HASH, struct affinity_key, struct affinity, 1 << 5, 0);
MAP(traffic, LRU_HASH, struct member_key, struct traffic, 1 << 11, 0);
MAP(backend_health, LRU_HASH, struct member_key, struct backend_health, 1 << 11, 0);
MAP(backend_states, LRU_HASH, struct member_key, struct backend_state, 1 << 5, 0);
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
  enum life_bits life_bits;
  enum previous_program previous_program;
  enum family family;
  struct trace_event trace_event;
} exported_types = {};
