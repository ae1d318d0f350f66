// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// Counters, trace events and traffic totals.
#pragma once

#include "base.h"

INLINE void count(enum outcome outcome) {
  struct counter *counter = array_element(&counters, outcome);
  if (counter)
    counter->count++;
}

// Counts an outcome and, while someone is tracing, describes it. Both pointers may be null.
SUBPROGRAM int report(enum outcome outcome, const struct tuple *tuple, port_id id,
                      const struct backend *backend) {
  count(outcome);
  const struct moment *until = array_element(&trace_until, 0);
  if (!until || until->at <= now())
    return 0;

  struct trace_event *event = bpf_ringbuf_reserve(&trace_events, sizeof(*event), 0);
  if (!event) {
    count(OUTCOME_TRACE_LOST);
    return 0;
  }
  *event = (struct trace_event){.at = bpf_ktime_get_ns(), .id = id, .outcome = outcome};
  if (tuple)
    event->tuple = *tuple;
  if (backend)
    event->backend = *backend;
  bpf_ringbuf_submit(event, 0);
  return 0;
}

// Packets and bytes share a word, so that counting a packet is one atomic addition.
enum { BYTE_COUNT_BITS = 38 };

INLINE __u64 one_packet_of(__u32 bytes) { return (1ULL << BYTE_COUNT_BITS) + bytes; }

SUBPROGRAM int add_traffic(port_id id, const struct backend *backend, __u32 connections,
                           __u64 packets_and_bytes, __u32 moves) {
  if (!backend)
    return 0;
  struct member_key key = {.id = id, .address = backend->address, .port = backend->port};
  struct traffic *total = bpf_map_lookup_elem(&traffic, &key);
  if (!total) {
    bpf_map_update_elem(&traffic, &key, &(struct traffic){}, BPF_NOEXIST);
    total = bpf_map_lookup_elem(&traffic, &key);
    if (!total)
      return 0;
  }
  __sync_fetch_and_add(&total->connections, connections);
  __sync_fetch_and_add(&total->moves, moves);
  __sync_fetch_and_add(&total->packets, packets_and_bytes >> BYTE_COUNT_BITS);
  __sync_fetch_and_add(&total->bytes, packets_and_bytes & ((1ULL << BYTE_COUNT_BITS) - 1));
  return 0;
}
