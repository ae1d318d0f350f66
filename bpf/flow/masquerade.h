// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// Gives a flow its source on the wire. That waits for the first packet to reach egress, because
// only then is the device known, and only then is it known that the CNI has not masqueraded it
// already.
#pragma once

#include "../route.h"
#include "claim.h"
#include "follow.h"

// The first packet has crossed the stack, and so the firewall, and come out unchanged. The rest may
// skip the stack if our own route lookups agree with it, both ways.
INLINE bool earns_short_cut(struct __sk_buff *skb, struct workbench *bench,
                            const struct packet *packet) {
  if (!(bench->flow.flags & FLOW_SHORT_CUT_ALLOWED) || skb->mark || packet->l3 != ETH_HLEN)
    return false;
  struct tuple *tuple = &bench->other_key;
  set_reply(tuple, &bench->key, SIDE_EGRESS);
  if ((__u32)device_towards(skb, tuple, 0) != skb->ifindex)
    return false;
  set_reply(tuple, &bench->owner, SIDE_EGRESS);
  return device_towards(skb, tuple, bench->flow.arrival_ifindex);
}

// Two packets of one flow can get here at once; the port of the first to finish stands.
INLINE bool publish_wire_port(struct flow *flow, const struct flow *draft) {
  union both_ports {
    struct {
      __be16 inner, wire;
    };
    __u32 word;
  } before = {{draft->inner_port, 0}}, after = {{draft->inner_port, draft->wire_port}};
  flow->connection.wire_source = draft->connection.wire_source;
  return __sync_bool_compare_and_swap((word32 *)&flow->inner_port, before.word, after.word);
}

INLINE enum exit fail_to_masquerade(const struct workbench *bench, enum outcome reason) {
  report(reason, &bench->owner, bench->flow.connection.id, &bench->flow.connection.backend);
  return EXIT_DROP;
}

// Returns EXIT_ONWARD if the flow now has a source.
SUBPROGRAM int masquerade_flow(struct __sk_buff *skb, const struct packet *packet) {
  struct workbench *bench = get_workbench();
  struct match match;
  if (!packet || !bench || !match_flow(&packet->tuple, &match))
    return EXIT_DROP;
  struct flow *flow = match.flow;
  bench->owner = match.owner;
  bench->flow = *flow;

  struct connection *draft = &bench->flow.connection;
  const struct device *device = find_device(skb->ifindex);
  if (device)
    draft->wire_source = *OF_FAMILY(device->source, &draft->backend.address);
  if (is_unset(&draft->wire_source))
    return fail_to_masquerade(bench, OUTCOME_DROP_NO_SOURCE_ADDRESS);
  if (!claim_wire(skb))
    return fail_to_masquerade(bench, OUTCOME_DROP_NO_FREE_PORT);

  if (!still_under(flow, &bench->owner) || !publish_wire_port(flow, &bench->flow)) {
    delete_flow(&bench->key);
    return EXIT_ONWARD;
  }
  if (earns_short_cut(skb, bench, packet)) {
    flow->flags |= FLOW_SHORT_CUT;
    report(OUTCOME_SHORT_CUT_TAKEN, &bench->owner, draft->id, &draft->backend);
  }
  save_flow(&bench->owner, flow);
  return EXIT_ONWARD;
}
