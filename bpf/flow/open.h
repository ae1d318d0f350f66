// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// Makes a flow for a packet that has none: to a Service's backend, or to step around a port clash.
#pragma once

#include <linux/if_packet.h>

#include "../packet/checksum.h"
#include "../route.h"
#include "../service/select.h"
#include "../socket/steering.h"
#include "claim.h"
#include "expire.h"
#include "track.h"

INLINE enum exit refuse_packet(const struct workbench *bench, enum outcome reason) {
  report(reason, &bench->request.tuple, bench->request.frontend.id, NULL);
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
  struct workbench *bench = get_workbench();
  if (!bench)
    return false;
  const struct tuple *tuple = &bench->owner;
  const struct frontend *frontend = &bench->request.frontend;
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
  struct workbench *bench = get_workbench();
  if (!bench)
    return READ_ABSENT;
  struct request *request = &bench->request;
  *request = (struct request){.tuple = bench->owner};

  bool stands_in = false;
  if (bench->owner.side == SIDE_EGRESS) {
    // What is forwarded was judged at ingress, and what a socket hook steered, there.
    if (skb->ingress_ifindex)
      return READ_ABSENT;
    request->origin = ORIGIN_NODE;
    const struct steering *steering = steering_of_packet(skb, &bench->owner);
    if (steering && !steering->stands_in)
      return READ_ABSENT;
    if (steering)
      set_destination(&request->tuple, &steering->frontend.address, steering->frontend.port);
    stands_in = steering;
  }

  enum reading found = find_frontend(&request->tuple, request->origin, &request->frontend);
  if (found == READ_ABSENT || stands_in)
    return found;
  if (is_enabled(SETTINGS_DRAINING) || (!replacing && belongs_to_kernel(skb)))
    return READ_ABSENT;
  return found;
}

// The node's own flows are masqueraded at once, as the device that leads to the backend.
SUBPROGRAM int choose_node_source(struct __sk_buff *skb) {
  struct workbench *bench = get_workbench();
  if (!bench)
    return false;
  struct connection *connection = &bench->flow.connection;
  const struct address *backend = &connection->backend.address;
  if (bench->flow.flags & FLOW_TO_NODE) {
    connection->wire_source = *backend;
    return true;
  }
  bench->key = (struct tuple){.source = unspecified_like(backend), .destination = *backend};
  const struct device *device = find_device(device_towards(skb, &bench->key, 0));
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

INLINE void draft_flow(struct __sk_buff *skb, struct workbench *bench, const struct packet *packet,
                       enum device_flags arrival) {
  struct flow *flow = &bench->flow;
  __builtin_memset(flow, 0, sizeof(*flow));
  flow->flags = flags_for(&bench->request, arrival);
  flow->seen = now();
  flow->arrival_ifindex = skb->ifindex;
  flow->inner_port = bench->owner.source_port;
  flow->connection.id = bench->request.frontend.id;
  flow->connection.backend = bench->request.backend;
  if (packet->tuple.protocol == PROTOCOL_UDP)
    flow->connection.udp.stand_in_label = packet->stand_in_label;
  else
    flow->connection.progress[CLIENT].next = packet->sequence_end;
  flow->connection.serial = bpf_get_prandom_u32();
}

// Links go in first and the owner last, so that no packet finds half a flow.
SUBPROGRAM int install_flow(struct __sk_buff *skb, bool inner_is_ours) {
  struct workbench *bench = get_workbench();
  if (!bench)
    return EXIT_DROP;
  struct flow *flow = &bench->flow;
  if (bench->owner.side == SIDE_INGRESS) {
    if (!claim_inner(skb, bench, inner_is_ours))
      return refuse_packet(bench, OUTCOME_DROP_NO_FREE_PORT);
  } else {
    if (!(flow->flags & FLOW_FROM_NODE))
      flow->connection.wire_source = bench->owner.source;
    else if (!choose_node_source(skb))
      return refuse_packet(bench, OUTCOME_DROP_NO_ROUTE);
    if (!claim_wire(skb))
      return refuse_packet(bench, OUTCOME_DROP_NO_FREE_PORT);
  }

  bool inserted = insert_flow(&bench->owner, flow);
  if (inserted && issue_ticket(&bench->owner, flow->connection.serial)) {
    if (flow->flags & FLOW_IS_LOAD)
      add_load(flow->connection.id, &flow->connection.backend, 1);
    return EXIT_ONWARD;
  }
  if (inserted)
    delete_flow(&bench->owner);
  remove_links(&bench->owner, flow, false);
  // Another CPU may have made the same flow a moment ago, which is just as good.
  if (find_flow(&bench->owner))
    return EXIT_ONWARD;
  return refuse_packet(bench, OUTCOME_DROP_FLOW_TABLE_FULL);
}

// Removes the flow that a packet has outlived, leaving a copy in `removed`.
INLINE bool remove_outlived(struct workbench *bench, const struct packet *packet) {
  const struct flow *flow = find_flow(&bench->owner);
  // A stand-in flow is also outlived when its port goes to a socket that wants another Service.
  bool keep_answers = flow && bench->owner.protocol == PROTOCOL_UDP &&
                      flow->connection.udp.stand_in_label == packet->stand_in_label;
  return remove_flow(&bench->owner, &bench->removed, keep_answers);
}

// Decides where the packet goes, as `request.backend`. Returns EXIT_ONWARD if it needs a flow.
SUBPROGRAM int choose_destination(struct __sk_buff *skb, enum reading found) {
  struct workbench *bench = get_workbench();
  if (!bench)
    return EXIT_UNTOUCHED;
  struct request *request = &bench->request;
  enum choice choice = choose_backend(request, found);
  if (choice == CHOICE_MADE)
    return EXIT_ONWARD;
  if (choice == CHOICE_REFUSED)
    return refuse_packet(bench, request->refusal);

  // The node's own flows pass egress a second time, already wearing their wire tuple. IPv6
  // forgets where a packet came from when it cuts it into new fragments.
  bool rerouted = skb->ingress_ifindex == LOOPBACK_IFINDEX || (!skb->ingress_ifindex && !skb->sk);
  if (rerouted || !clashes_with_flow(&bench->owner, &bench->key))
    return EXIT_UNTOUCHED;
  request->frontend.id = 0;
  request->backend = (struct backend){bench->owner.destination, bench->owner.destination_port, 0};
  return EXIT_ONWARD;
}

INLINE void announce_flow(const struct workbench *bench, bool moved) {
  const struct connection *connection = &bench->flow.connection;
  const struct tuple *asked = &bench->request.tuple;
  if (connection->id)
    report(moved ? OUTCOME_FLOW_MOVED : OUTCOME_FLOW_OPENED, asked, connection->id,
           &connection->backend);
  if (!connection->id || bench->flow.inner_port != bench->owner.source_port)
    report(OUTCOME_PORT_REMAPPED, asked, connection->id, &connection->backend);
  if (bench->flow.flags & FLOW_WATCHED)
    note_attempt(&bench->request);
}

// A bridge's ports see frames that are for the bridge as another host's.
INLINE bool is_for_this_node(const struct __sk_buff *skb, enum device_flags arrival) {
  return skb->pkt_type == PACKET_HOST ||
         (skb->pkt_type == PACKET_OTHERHOST && (arrival & DEVICE_BRIDGE_PORT));
}

// Whether the flow that was removed is one whose SYN the backend never answered.
INLINE bool replaces_unanswered(const struct workbench *bench) {
  return bench->replaces && bench->removed.state == FLOW_OPENING &&
         bench->owner.protocol != PROTOCOL_UDP;
}

// Finishes the flow that has been drafted.
INLINE enum exit complete_flow(struct __sk_buff *skb, struct workbench *bench) {
  const struct connection *old = &bench->removed.connection;
  const struct backend *backend = &bench->request.backend;
  bool stays = bench->replaces && is_backend(&old->backend, &backend->address, backend->port);
  bool moves = bench->replaces && !stays &&
               (bench->owner.protocol == PROTOCOL_UDP || replaces_unanswered(bench));
  if (stays)
    bench->flow.inner_port = bench->removed.inner_port;
  if (moves)
    add_traffic(old->id, &old->backend, 0, 0, 1);
  bool backend_is_frontend =
      bench->request.frontend.id &&
      is_backend(backend, &bench->owner.destination, bench->owner.destination_port);

  if (!make_room(&bench->removed))
    return refuse_packet(bench, OUTCOME_DROP_FLOW_TABLE_FULL);
  enum exit exit = install_flow(skb, stays || backend_is_frontend);
  if (exit == EXIT_ONWARD)
    announce_flow(bench, moves);
  return exit;
}

// Returns EXIT_ONWARD if the packet now has a flow, and otherwise what to do with it.
SUBPROGRAM int open_flow(struct __sk_buff *skb, const struct packet *packet, bool outlived) {
  struct workbench *bench = get_workbench();
  if (!packet || !bench)
    return EXIT_UNTOUCHED;
  bench->owner = packet->tuple;
  enum reading found = find_service(skb, outlived);
  bool needed = found != READ_ABSENT || outlived || clashes_with_flow(&bench->owner, &bench->key);
  if (!needed || !is_well_formed(skb, packet))
    return EXIT_UNTOUCHED;

  const struct device *device = find_device(skb->ifindex);
  enum device_flags arrival = device ? device->flags : 0;
  bench->client_netns = device ? device->peer_netns : -1;
  if (packet->tuple.side == SIDE_INGRESS) {
    if (!is_for_this_node(skb, arrival))
      return EXIT_UNTOUCHED;
    bench->request.origin = origin_of(&packet->tuple.source, arrival);
  }

  bench->replaces = outlived && remove_outlived(bench, packet);
  if (replaces_unanswered(bench))
    bench->request.backend = bench->removed.connection.backend;
  enum exit exit = choose_destination(skb, found);
  if (exit != EXIT_ONWARD)
    return exit;
  draft_flow(skb, bench, packet, arrival);
  return complete_flow(skb, bench);
}
