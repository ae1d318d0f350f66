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
INLINE bool earns_short_cut(struct __sk_buff *skb, struct flow_scratch *scratch,
                            const struct packet *packet) {
  if (!(scratch->flow.flags & FLOW_SHORT_CUT_ALLOWED) || skb->mark || packet->l3 != ETH_HLEN)
    return false;
  struct tuple *tuple = &scratch->other_key;
  set_reply(tuple, &scratch->key, SIDE_EGRESS);
  if ((__u32)device_towards(skb, tuple, 0) != skb->ifindex)
    return false;
  set_reply(tuple, &scratch->owner, SIDE_EGRESS);
  return device_towards(skb, tuple, scratch->flow.arrival_ifindex);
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

INLINE enum exit fail_to_masquerade(const struct flow_scratch *scratch, enum outcome reason) {
  report(reason, &scratch->owner, scratch->flow.connection.id, &scratch->flow.connection.backend);
  return EXIT_DROP;
}

// Returns EXIT_ONWARD if the flow now has a source.
SUBPROGRAM int masquerade_flow(struct __sk_buff *skb, const struct packet *packet) {
  struct flow_scratch *scratch = get_flow_scratch();
  struct match match;
  if (!packet || !scratch || !match_flow(&packet->tuple, &match))
    return EXIT_DROP;
  struct flow *flow = match.flow;
  scratch->owner = match.owner;
  scratch->flow = *flow;

  struct connection *draft = &scratch->flow.connection;
  const struct device *device = find_device(skb->ifindex);
  if (device)
    draft->wire_source = *OF_FAMILY(device->source, &draft->backend.address);
  if (is_unset(&draft->wire_source))
    return fail_to_masquerade(scratch, OUTCOME_DROP_NO_SOURCE_ADDRESS);
  if (!claim_wire(skb))
    return fail_to_masquerade(scratch, OUTCOME_DROP_NO_FREE_PORT);

  if (!still_under(flow, &scratch->owner) || !publish_wire_port(flow, &scratch->flow)) {
    delete_flow(&scratch->key);
    return EXIT_ONWARD;
  }
  if (earns_short_cut(skb, scratch, packet)) {
    flow->flags |= FLOW_SHORT_CUT;
    report(OUTCOME_SHORT_CUT_TAKEN, &scratch->owner, draft->id, &draft->backend);
  }
  save_flow(&scratch->owner, flow);
  return EXIT_ONWARD;
}
