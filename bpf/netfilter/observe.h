// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// Netfilter translates these connections, and the flow table only observes them: for the counters,
// least-connection and dead backends. One that finds the table full is served all the same.
#pragma once

#include "../nat/open.h"
#include "conntrack.h"

// The scratch's request says what was asked for and where it goes. Returns whether it has a flow.
SUBPROGRAM int observe_flow(struct __sk_buff *skb, const struct packet *packet) {
  struct flow_scratch *scratch = get_flow_scratch();
  if (!packet || !scratch)
    return false;
  struct flow *flow = &scratch->flow;
  const struct request *request = &scratch->request;
  draft_flow(skb, scratch, packet, 0);
  flow->flags = (flow->flags & (FLOW_IS_LOAD | FLOW_WATCHED | FLOW_FROM_NODE)) | FLOW_NETFILTER |
                (request->masquerade ? FLOW_MASQUERADE : 0);
  flow->connection.frontend = request->tuple.destination;
  flow->inner_port = request->tuple.destination_port;

  set_link_key(&scratch->key, &scratch->owner, flow, ROLE_INNER_REPLY);
  if (!make_room(&scratch->removed) || !insert_link(scratch, &scratch->key, ROLE_INNER_REPLY))
    return false;
  return publish_flow(scratch);
}

// For a connection whose backend was not chosen by this packet.
INLINE bool take_entry(struct flow_scratch *scratch) {
  scratch->request.backend = scratch->entry.backend;
  return apply_policy(&scratch->request) == CHOICE_MADE;
}

// The node's own packets meet a hook only after NAT, so conntrack must say what they asked for.
// Returns whether there is a flow to observe.
SUBPROGRAM int find_node_flow(struct __sk_buff *skb, const struct packet *packet, bool outlived) {
  struct flow_scratch *scratch = get_flow_scratch();
  // On loopback the answer has the frontend's address again before any hook sees it.
  if (!packet || !scratch || skb->ingress_ifindex || skb->ifindex == LOOPBACK_IFINDEX)
    return false;
  const struct conntrack_entry *entry = &scratch->entry;
  scratch->owner = packet->tuple;
  set_reply(&scratch->key, &scratch->owner, SIDE_INGRESS);
  if (!read_conntrack(skb, &scratch->key, &scratch->entry) || !entry->is_reply ||
      !entry->is_translated)
    return false;

  struct request *request = &scratch->request;
  *request = (struct request){.tuple = scratch->owner, .origin = ORIGIN_NODE};
  set_destination(&request->tuple, &entry->frontend.address, entry->frontend.port);
  if (find_frontend(&request->tuple, ORIGIN_NODE, &request->frontend) != READ_WHOLE)
    return false;
  request->requester = BY_CONNTRACK;
  if (outlived)
    remove_outlived(scratch, packet);
  if (!take_entry(scratch))
    return false;
  announce_choice(request, false);
  return true;
}
