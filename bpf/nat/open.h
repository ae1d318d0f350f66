// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// Makes a flow for a packet that has none: to a Service's backend, or to step around a port clash.
#pragma once

#include <linux/if_packet.h>

#include "../packet/checksum.h"
#include "../route.h"
#include "../select/select.h"
#include "../socket/steering.h"
#include "claim.h"
#include "expire.h"
#include "track.h"

INLINE enum exit refuse_packet(const struct flow_scratch *scratch, enum outcome reason) {
  report(reason, &scratch->request.tuple, scratch->request.frontend.id, NULL);
  return reason == OUTCOME_DROP_NO_ENDPOINTS ? EXIT_REJECT : EXIT_DROP;
}

INLINE bool is_well_formed(struct __sk_buff *skb, const struct packet *packet) {
  const struct address *source = &packet->tuple.source;
  if (packet->tuple.side == SIDE_EGRESS)
    return true;
  return !is_unspecified(source) && !is_multicast(source) && !is_loopback(source) &&
         ip_header_is_intact(skb, packet);
}

// Whether a packet that matches a frontend is nonetheless someone else's.
SUBPROGRAM int belongs_to_kernel(struct __sk_buff *skb) {
  struct flow_scratch *scratch = get_flow_scratch();
  if (!scratch)
    return false;
  const struct tuple *tuple = &scratch->owner;
  const struct frontend *frontend = &scratch->request.frontend;
  if (is_node_address(&tuple->destination)) {
    enum socket_use use = socket_use(skb, tuple, BPF_F_CURRENT_NETNS);
    // A node-local DNS cache takes over a ClusterIP by assigning it and binding to it.
    if (use == SOCKET_CONNECTED || (use == SOCKET_BOUND && frontend->kind == FRONTEND_CLUSTER_IP))
      return true;
  }
  if (tuple->protocol != PROTOCOL_UDP)
    return false;
  // Either the answer to something sent from this very port, or a flow that kube-proxy made.
  struct backend target = {};
  enum conntrack_use use = conntrack_use(skb, tuple, &target);
  return use == CONNTRACK_REPLY ||
         (use == CONNTRACK_TRANSLATED && still_serves(frontend->id, &target));
}

// Fills in the request, and finds its frontend if it is one for us to serve.
SUBPROGRAM int find_service(struct __sk_buff *skb, bool replacing) {
  struct flow_scratch *scratch = get_flow_scratch();
  if (!scratch)
    return READ_ABSENT;
  struct request *request = &scratch->request;
  *request = (struct request){.tuple = scratch->owner};

  bool stands_in = false;
  if (scratch->owner.side == SIDE_EGRESS) {
    // What is forwarded was judged at ingress, and what a socket hook steered, there.
    if (skb->ingress_ifindex)
      return READ_ABSENT;
    request->origin = ORIGIN_NODE;
    const struct steering *steering = steering_of_packet(skb, &scratch->owner);
    if (steering && !steering->stands_in)
      return READ_ABSENT;
    if (steering)
      set_destination(&request->tuple, &steering->frontend.address, steering->frontend.port);
    stands_in = steering;
  }

  if (is_enabled(SETTINGS_NETFILTER) && !stands_in && !is_loopback(&request->tuple.destination))
    return READ_ABSENT;
  enum reading found = find_frontend(&request->tuple, request->origin, &request->frontend);
  if (found == READ_ABSENT || stands_in)
    return found;
  if (is_enabled(SETTINGS_DRAINING) || (!replacing && belongs_to_kernel(skb)))
    return READ_ABSENT;
  return found;
}

// The node's own flows are masqueraded at once, as the device that leads to the backend.
SUBPROGRAM int choose_node_source(struct __sk_buff *skb) {
  struct flow_scratch *scratch = get_flow_scratch();
  if (!scratch)
    return false;
  struct connection *connection = &scratch->flow.connection;
  const struct address *backend = &connection->backend.address;
  if (scratch->flow.flags & FLOW_TO_NODE) {
    connection->wire_source = *backend;
    return true;
  }
  scratch->key = (struct tuple){.source = unspecified_like(backend), .destination = *backend};
  const struct device *device = find_device(device_towards(skb, &scratch->key, 0));
  if (device)
    connection->wire_source = *OF_FAMILY(device->source, backend);
  return !is_unset(&connection->wire_source);
}

INLINE enum flow_flags flags_for(const struct request *request, enum device_flags arrival) {
  if (!request->frontend.id)
    return 0;
  enum flow_flags flags = is_node_address(&request->backend.address) ? FLOW_TO_NODE : 0;
  if (request->set.scheduler == SCHEDULER_LEAST_CONNECTION)
    flags |= FLOW_IS_LOAD;
  if (request->set.watched)
    flags |= FLOW_WATCHED;
  if (request->origin == ORIGIN_NODE)
    return flags | FLOW_FROM_NODE;
  if (request->masquerade && !(flags & FLOW_TO_NODE))
    flags |= FLOW_MASQUERADE;
  if (!(arrival & DEVICE_UPLINK))
    return flags;
  if ((flags & FLOW_MASQUERADE) && !(request->backend.flags & BACKEND_ON_NODE) &&
      is_enabled(SETTINGS_SHORT_CUT))
    flags |= FLOW_SHORT_CUT_ALLOWED;
  return flags | FLOW_FROM_UPLINK;
}

INLINE void draft_flow(struct __sk_buff *skb, struct flow_scratch *scratch,
                       const struct packet *packet, enum device_flags arrival) {
  struct flow *flow = &scratch->flow;
  __builtin_memset(flow, 0, sizeof(*flow));
  flow->flags = flags_for(&scratch->request, arrival);
  flow->seen = now();
  flow->arrival_ifindex = skb->ifindex;
  flow->inner_port = scratch->owner.source_port;
  flow->connection.id = scratch->request.frontend.id;
  flow->connection.backend = scratch->request.backend;
  if (packet->tuple.protocol == PROTOCOL_UDP)
    flow->connection.udp.stand_in_label = packet->stand_in_label;
  else
    flow->connection.progress[CLIENT].next = packet->sequence_end;
  flow->connection.serial = bpf_get_prandom_u32();
}

// Inserts the owner of a flow whose links are in place. If that fails, the links go too.
INLINE bool publish_flow(struct flow_scratch *scratch) {
  struct flow *flow = &scratch->flow;
  bool inserted = insert_flow(&scratch->owner, flow);
  if (inserted && issue_ticket(&scratch->owner, flow->connection.serial)) {
    if (flow->flags & FLOW_IS_LOAD)
      add_load(flow->connection.id, &flow->connection.backend, 1);
    return true;
  }
  if (inserted)
    delete_flow(&scratch->owner);
  remove_links(&scratch->owner, flow, false);
  return false;
}

// Links go in first and the owner last, so that no packet finds half a flow.
SUBPROGRAM int install_flow(struct __sk_buff *skb, bool inner_is_ours) {
  struct flow_scratch *scratch = get_flow_scratch();
  if (!scratch)
    return EXIT_DROP;
  struct flow *flow = &scratch->flow;
  if (scratch->owner.side == SIDE_INGRESS) {
    if (!claim_inner(skb, scratch, inner_is_ours))
      return refuse_packet(scratch, OUTCOME_DROP_NO_FREE_PORT);
  } else {
    if (!(flow->flags & FLOW_FROM_NODE))
      flow->connection.wire_source = scratch->owner.source;
    else if (!choose_node_source(skb))
      return refuse_packet(scratch, OUTCOME_DROP_NO_ROUTE);
    if (!claim_wire(skb))
      return refuse_packet(scratch, OUTCOME_DROP_NO_FREE_PORT);
  }

  // Another CPU may have made the same flow a moment ago, which is just as good.
  if (publish_flow(scratch) || find_flow(&scratch->owner))
    return EXIT_ONWARD;
  return refuse_packet(scratch, OUTCOME_DROP_FLOW_TABLE_FULL);
}

// Removes the flow that a packet has outlived, leaving a copy in `removed`.
INLINE bool remove_outlived(struct flow_scratch *scratch, const struct packet *packet) {
  const struct flow *flow = find_flow(&scratch->owner);
  // A stand-in flow is also outlived when its port goes to a socket that wants another Service.
  bool keep_answers = flow && !(flow->flags & FLOW_NETFILTER) &&
                      scratch->owner.protocol == PROTOCOL_UDP &&
                      flow->connection.udp.stand_in_label == packet->stand_in_label;
  return remove_flow(&scratch->owner, &scratch->removed, keep_answers);
}

// While a flow is handed back, netfilter translates some of its packets, which then look like a
// clash with that very flow. Answers go on like that if the hand-back is abandoned.
INLINE bool may_be_exported(struct __sk_buff *skb, struct flow_scratch *scratch) {
  if (scratch->owner.side != SIDE_EGRESS || scratch->owner.protocol != PROTOCOL_UDP)
    return false;
  set_reply(&scratch->key, &scratch->owner, SIDE_INGRESS);
  struct backend target = {};
  return is_enabled(SETTINGS_DRAINING) ||
         conntrack_use(skb, &scratch->key, &target) == CONNTRACK_TRANSLATED;
}

// Decides where the packet goes, as `request.backend`. Returns EXIT_ONWARD if it needs a flow.
SUBPROGRAM int choose_destination(struct __sk_buff *skb, enum reading found) {
  struct flow_scratch *scratch = get_flow_scratch();
  if (!scratch)
    return EXIT_UNTOUCHED;
  struct request *request = &scratch->request;
  enum choice choice = choose_backend(request, found);
  if (choice == CHOICE_MADE)
    return EXIT_ONWARD;
  if (choice == CHOICE_REFUSED)
    return refuse_packet(scratch, request->refusal);

  // The node's own flows pass egress a second time, already wearing their wire tuple. IPv6
  // forgets where a packet came from when it cuts it into new fragments.
  bool rerouted = skb->ingress_ifindex == LOOPBACK_IFINDEX || (!skb->ingress_ifindex && !skb->sk);
  if (rerouted || !clashes_with_flow(&scratch->owner, &scratch->key) ||
      may_be_exported(skb, scratch))
    return EXIT_UNTOUCHED;
  request->frontend.id = 0;
  request->backend =
      (struct backend){scratch->owner.destination, scratch->owner.destination_port, 0};
  return EXIT_ONWARD;
}

INLINE void announce_choice(const struct request *request, bool moved) {
  report(moved ? OUTCOME_FLOW_MOVED : OUTCOME_FLOW_OPENED, &request->tuple, request->frontend.id,
         &request->backend);
  if (request->set.watched)
    note_attempt(request);
}

INLINE void announce_flow(const struct flow_scratch *scratch, bool moved) {
  const struct connection *connection = &scratch->flow.connection;
  const struct tuple *asked = &scratch->request.tuple;
  if (connection->id)
    announce_choice(&scratch->request, moved);
  if (!connection->id || scratch->flow.inner_port != scratch->owner.source_port)
    report(OUTCOME_PORT_REMAPPED, asked, connection->id, &connection->backend);
}

// A bridge's ports see frames that are for the bridge as another host's.
INLINE bool is_for_this_node(const struct __sk_buff *skb, enum device_flags arrival) {
  return skb->pkt_type == PACKET_HOST ||
         (skb->pkt_type == PACKET_OTHERHOST && (arrival & DEVICE_BRIDGE_PORT));
}

// Whether the flow that was removed is one whose SYN the backend never answered.
INLINE bool replaces_unanswered(const struct flow_scratch *scratch) {
  return scratch->replaces && scratch->removed.state == FLOW_OPENING &&
         scratch->owner.protocol != PROTOCOL_UDP;
}

// Finishes the flow that has been drafted.
INLINE enum exit complete_flow(struct __sk_buff *skb, struct flow_scratch *scratch) {
  const struct connection *old = &scratch->removed.connection;
  const struct backend *backend = &scratch->request.backend;
  bool stays = scratch->replaces && is_backend(&old->backend, &backend->address, backend->port);
  bool moves = scratch->replaces && !stays &&
               (scratch->owner.protocol == PROTOCOL_UDP || replaces_unanswered(scratch));
  if (stays)
    scratch->flow.inner_port = scratch->removed.inner_port;
  if (moves)
    add_traffic(old->id, &old->backend, 0, 0, 1);
  bool backend_is_frontend =
      scratch->request.frontend.id &&
      is_backend(backend, &scratch->owner.destination, scratch->owner.destination_port);

  if (!make_room(&scratch->removed))
    return refuse_packet(scratch, OUTCOME_DROP_FLOW_TABLE_FULL);
  enum exit exit = install_flow(skb, stays || backend_is_frontend);
  if (exit == EXIT_ONWARD)
    announce_flow(scratch, moves);
  return exit;
}

// Returns EXIT_ONWARD if the packet now has a flow, and otherwise what to do with it.
SUBPROGRAM int open_flow(struct __sk_buff *skb, const struct packet *packet, bool outlived) {
  struct flow_scratch *scratch = get_flow_scratch();
  if (!packet || !scratch)
    return EXIT_UNTOUCHED;
  scratch->owner = packet->tuple;
  enum reading found = find_service(skb, outlived);
  bool needed =
      found != READ_ABSENT || outlived || clashes_with_flow(&scratch->owner, &scratch->key);
  if (!needed || !is_well_formed(skb, packet))
    return EXIT_UNTOUCHED;

  const struct device *device = find_device(skb->ifindex);
  enum device_flags arrival = device ? device->flags : 0;
  scratch->client_netns = device ? device->peer_netns : -1;
  if (packet->tuple.side == SIDE_INGRESS) {
    if (!is_for_this_node(skb, arrival))
      return EXIT_UNTOUCHED;
    scratch->request.origin = origin_of(&packet->tuple.source, arrival);
  }

  scratch->replaces = outlived && remove_outlived(scratch, packet);
  if (replaces_unanswered(scratch))
    scratch->request.backend = scratch->removed.connection.backend;
  enum exit exit = choose_destination(skb, found);
  if (exit != EXIT_ONWARD)
    return exit;
  draft_flow(skb, scratch, packet, arrival);
  return complete_flow(skb, scratch);
}
