// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// Expiry and eviction, with no help from the agent. Both take the oldest ticket from the queue, and
// either remove its flow or send the ticket to the back; so no step ever scans the table.
#pragma once

#include "links.h"

#define HANDSHAKE_TIMEOUT (60 * SECOND)
#define CLOSED_TIMEOUT (10 * SECOND)
#define RETIRED_TIMEOUT (5 * SECOND)

// Every flow is visited once in a round. Steps are kept short, since they run in softirq context.
#define ROUND (10 * SECOND)
#define LONGEST_PAUSE (100 * MILLISECOND)
enum { VISITS_PER_STEP = 512, EVICTION_ATTEMPTS = 128 };

struct expiry_timer {
  struct bpf_timer timer;
};

MAP(expiry_timer, ARRAY, __u32, struct expiry_timer, 1, 0);

INLINE __u64 timeout_of(const struct tuple *key, const struct flow *flow,
                        const struct settings *current) {
  if (flow->flags & FLOW_RETIRED)
    return RETIRED_TIMEOUT;
  if (key->protocol == PROTOCOL_UDP)
    return SECOND *
           (flow->state == FLOW_ESTABLISHED ? current->udp_stream_seconds : current->udp_seconds);
  switch (flow->state) {
  case FLOW_ESTABLISHED:
    return SECOND * current->tcp_established_seconds;
  case FLOW_HALF_CLOSED:
    return SECOND * current->tcp_close_wait_seconds;
  case FLOW_CLOSED:
    return CLOSED_TIMEOUT;
  default:
    return HANDSHAKE_TIMEOUT;
  }
}

// A UDP client would keep such a flow alive for ever, with its replies going nowhere.
INLINE bool lost_its_source(const struct tuple *key, const struct flow *flow) {
  return key->protocol == PROTOCOL_UDP && flow->role == ROLE_OWNER && flow->connection.id &&
         flow->wire_port && !is_node_address(&flow->connection.wire_source);
}

INLINE bool is_evictable(const struct flow *flow) {
  return flow->role != ROLE_OWNER || flow->state < FLOW_ESTABLISHED || flow->state == FLOW_CLOSED;
}

// Returns whether the ticket's flow stays.
INLINE bool review(struct tuple *key, __u8 serial, bool evict, struct flow *spare) {
  const struct settings *current = get_settings();
  struct flow *flow = find_flow(key);
  if (!flow || !needs_ticket(flow) || serial_of(flow) != serial)
    return false;
  if (!current)
    return true;

  bool expired =
      older_than(flow->seen, timeout_of(key, flow, current)) || lost_its_source(key, flow);
  if (!expired && !(evict && is_evictable(flow))) {
    if (flow->role == ROLE_OWNER) {
      count_traffic(&flow->connection);
      save_flow(key, flow);
    }
    return true;
  }
  if (flow->role != ROLE_OWNER)
    delete_flow(key);
  else if (remove_flow(key, spare, false))
    report(expired ? OUTCOME_FLOW_EXPIRED : OUTCOME_FLOW_EVICTED, key, spare->connection.id,
           &spare->connection.backend);
  return false;
}

// `spare` is working space.
SUBPROGRAM int visit_oldest(bool evict, struct flow *spare) {
  struct flow_census *census = get_census();
  struct tuple ticket = {};
  if (!spare || !census || bpf_map_pop_elem(&flow_queue, &ticket))
    return 0;
  __u8 serial = ticket.pad;
  ticket.pad = 0;
  if (!review(&ticket, serial, evict, spare) || !push_ticket(&ticket, serial))
    __sync_fetch_and_sub(&census->count, 1);
  return 0;
}

// The ticket queue may hold a long run of flows that must stay. The room past this mark admits new
// flows for as long as they take to work through it.
INLINE bool is_nearly_full(void) {
  const struct flow_census *census = get_census();
  return census && census->count >= options.max_flows - 2 * options.max_flows / EVICTION_ATTEMPTS;
}

// A new flow may push out those that are closed or that no client has acknowledged.
INLINE bool make_room(struct flow *spare) {
  for (int attempt = 0; attempt < EVICTION_ATTEMPTS && is_nearly_full(); attempt++)
    visit_oldest(true, spare);
  return table_has_room();
}

static long visit_for_expiry(__u32 index __attribute__((unused)),
                             void *context __attribute__((unused))) {
  struct flow spare = {};
  visit_oldest(false, &spare);
  return 0;
}

static int expire_some(void *map __attribute__((unused)), __u32 *key __attribute__((unused)),
                       struct expiry_timer *self) {
  const struct flow_census *census = get_census();
  __u64 waiting = census ? census->count : 0;
  bpf_loop(waiting < VISITS_PER_STEP ? waiting : VISITS_PER_STEP, visit_for_expiry, NULL, 0);

  __u64 pause = ROUND / (waiting / VISITS_PER_STEP + 1);
  bpf_timer_start(&self->timer, pause < LONGEST_PAUSE ? pause : LONGEST_PAUSE, 0);
  return 0;
}

INLINE long arm_expiry(void) {
  enum { MONOTONIC_CLOCK = 1 };
  struct expiry_timer *self = array_element(&expiry_timer, 0);
  if (!self)
    return -1;
  // After an upgrade the timer exists already, and only its callback changes.
  bpf_timer_init(&self->timer, &expiry_timer, MONOTONIC_CLOCK);
  return bpf_timer_set_callback(&self->timer, expire_some) ?: bpf_timer_start(&self->timer, 0, 0);
}
