// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// Makes a flow for a packet that has none: to a Service's backend, or to step around a port clash.
#pragma once

#include "../failover.h"
#include "../packet/ownership.h"
#include "../socket/steering.h"
#include "claim.h"
#include "doubt.h"
#include "source.h"

INLINE enum exit refuse_packet(const struct flow_scratch *scratch, enum outcome reason) {
  report(reason, &scratch->request.tuple, scratch->request.frontend.id, NULL);
  return reason == OUTCOME_DROP_NO_ENDPOINTS ? EXIT_REJECT : EXIT_DROP;
}

// Whether a packet that matches a frontend is nonetheless someone else's.
SUBPROGRAM int belongs_to_kernel(struct __sk_buff *skb) {
  struct flow_scratch *scratch = get_flow_scratch();
  if (!scratch)
    return false;
  const struct tuple *tuple = &scratch->client;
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

// Starts the request, and finds its frontend if it is one for us to serve.
SUBPROGRAM int find_service(struct __sk_buff *skb, const struct packet *packet, bool replacing) {
  struct flow_scratch *scratch = get_flow_scratch();
  if (!packet || !scratch)
    return READ_ABSENT;
  start_request(scratch, packet);
  struct request *request = &scratch->request;

  bool stands_in = false, ingress = scratch->client.side == SIDE_INGRESS;
  if (!ingress) {
    // Forwarded packets were matched at ingress, and redirected sockets in connect().
    if (skb->ingress_ifindex)
      return READ_ABSENT;
    request->origin = ORIGIN_NODE;
    const struct steering *steering = steering_of_packet(skb, &scratch->client);
    if (steering && !steering->stands_in)
      return READ_ABSENT;
    if (steering)
      set_destination(&request->tuple, &steering->frontend.address, steering->frontend.port);
    stands_in = steering;
  }

  if (is_enabled(SETTINGS_NETFILTER) && !stands_in)
    return READ_ABSENT;
  enum reading found = find_frontend(&request->tuple, request->origin, &request->frontend);
  if (found == READ_ABSENT || stands_in)
    return found;
  if (is_draining() || !(ingress ? is_for_this_node(skb) : is_from_this_node(skb, packet)) ||
      (!replacing && belongs_to_kernel(skb)))
    return READ_ABSENT;
  return found;
}

INLINE enum flow_flags flags_for(const struct request *request, enum device_flags arrival) {
  if (!request->frontend.id)
    return 0;
  enum flow_flags flags = flags_of_request(request);
  if (is_node_address(&request->backend.address))
    flags |= FLOW_TO_NODE;
  if (flags & FLOW_FROM_NODE)
    return flags;
  if (request->masquerade && !(flags & FLOW_TO_NODE))
    flags |= FLOW_MASQUERADE;
  if (arrival & DEVICE_UPLINK)
    flags |= FLOW_FROM_UPLINK;
  return flags;
}

// Whether a hand-back has exported this packet's flow to conntrack. Netfilter then translates some
// of its packets, which look like a port clash with the flow itself.
INLINE bool may_be_exported(struct __sk_buff *skb, struct flow_scratch *scratch) {
  if (scratch->client.side != SIDE_EGRESS || scratch->client.protocol != PROTOCOL_UDP)
    return false;
  set_reply(&scratch->key, &scratch->client, SIDE_INGRESS);
  // Only the node's own requests pass netfilter before a hook. Any other with this flow's wire
  // tuple is a real clash: kube-proxy's masquerade has picked the same port.
  flow_ref ref = find_key(&scratch->key);
  const struct flow *other = flow_of(ref);
  if (other && role_of(ref) == ROLE_WIRE_REPLY &&
      (skb->ingress_ifindex || !(other->flags & FLOW_FROM_NODE)))
    return false;
  struct backend target = {};
  return is_draining() || conntrack_use(skb, &scratch->key, &target) == CONNTRACK_TRANSLATED;
}

// A frame that only crosses a bridge is no reply of ours, whatever its tuple.
INLINE bool is_leaving_bridged(struct __sk_buff *skb, const struct flow_scratch *scratch) {
  const struct device *device =
      scratch->client.side == SIDE_EGRESS ? find_device(skb->ifindex) : NULL;
  return device && (device->flags & DEVICE_BRIDGE_PORT) && !is_sent_by_node(skb);
}

// Decides where the packet goes, as `request.backend`. Returns EXIT_ONWARD if it needs a flow.
SUBPROGRAM int choose_destination(struct __sk_buff *skb, enum reading found, bool clashes) {
  struct flow_scratch *scratch = get_flow_scratch();
  if (!scratch)
    return EXIT_UNTOUCHED;
  struct request *request = &scratch->request;
  enum choice choice = choose_backend(request, found);
  if (choice == CHOICE_MADE)
    return EXIT_ONWARD;
  if (choice == CHOICE_REFUSED)
    return refuse_packet(scratch, request->refusal);

  // A rerouted packet passes egress a second time, already translated, and is no clash. Nor is an
  // IPv6 fragment that the node has cut, which has neither an ingress device nor a socket.
  bool rerouted = skb->ingress_ifindex == LOOPBACK_IFINDEX || (!skb->ingress_ifindex && !skb->sk);
  if (rerouted || !clashes || is_leaving_bridged(skb, scratch) || may_be_exported(skb, scratch))
    return EXIT_UNTOUCHED;
  request->frontend.id = 0;
  request->backend =
      (struct backend){scratch->client.destination, scratch->client.destination_port, 0};
  return EXIT_ONWARD;
}

// Claims all keys but the client's. Returns OUTCOME_FLOW_OPENED, or else why it could not.
INLINE enum outcome claim_ports(struct __sk_buff *skb, struct flow *flow,
                                const struct flow_scratch *scratch) {
  if (flow->side == SIDE_INGRESS) {
    bool stays = keeps_backend(scratch);
    if (stays)
      flow->inner_port = scratch->replaced.inner_port;
    bool backend_is_frontend =
        flow->id && is_backend(&flow->backend, &flow->destination, flow->destination_port);
    return claim_inner(skb, flow, stays || backend_is_frontend) ? OUTCOME_FLOW_OPENED
                                                                : OUTCOME_DROP_NO_FREE_PORT;
  }
  if (!(flow->flags & FLOW_FROM_NODE))
    flow->wire_source = flow->client;
  else if (!choose_node_source(skb, flow))
    return OUTCOME_DROP_NO_ROUTE;
  struct bpf_sock *socket = skb->sk;
  if (socket)
    socket = bpf_sk_fullsock(socket);
  if (socket && socket->bound_dev_if && !(flow->flags & FLOW_TO_NODE))
    flow->flags |= FLOW_DEVICE_BOUND;
  return claim_wire(skb, flow) ? OUTCOME_FLOW_OPENED : OUTCOME_DROP_NO_FREE_PORT;
}

INLINE void announce_flow(const struct flow_scratch *scratch, bool remapped) {
  const struct replaced_flow *old = &scratch->replaced;
  const struct request *request = &scratch->request;
  bool moved = old->exists && !keeps_backend(scratch) &&
               (scratch->client.protocol == PROTOCOL_UDP || old->unanswered);
  if (moved)
    add_traffic(old->id, &old->backend, 0, 0, 1);
  if (request->frontend.id)
    announce_choice(request, moved);
  if (!request->frontend.id || remapped)
    report(OUTCOME_PORT_REMAPPED, &request->tuple, request->frontend.id, &request->backend);
}

// Whether the node's own routes lead from the frontend back out of the device that was used to
// reach it.
INLINE bool is_routed_symmetrically(struct __sk_buff *skb, struct flow_scratch *scratch) {
  set_reply(&scratch->key, &scratch->client, SIDE_EGRESS);
  return (__u32)device_towards(skb, &scratch->key, ANY_MTU_FITS) == skb->ifindex;
}

// Finishes the flow that has been drafted.
INLINE enum exit install_flow(struct __sk_buff *skb, struct flow_scratch *scratch) {
  struct flow *flow = record_at(scratch->number);
  if (!flow)
    return EXIT_DROP;
  enum outcome outcome = claim_ports(skb, flow, scratch);
  if (outcome != OUTCOME_FLOW_OPENED) {
    abandon_flow(flow, scratch);
    return refuse_packet(scratch, outcome);
  }
  if ((flow->flags & FLOW_FROM_UPLINK) && is_routed_symmetrically(skb, scratch))
    flow->flags |= FLOW_STEERS_REPLIES;
  bool remapped = flow->inner_port != flow->client_port;
  if (publish_flow(flow, scratch))
    announce_flow(scratch, remapped);
  // If not, another CPU has made the same flow a moment ago, which is just as good.
  return EXIT_ONWARD;
}

// Returns EXIT_ONWARD if the packet now has a flow, and otherwise what to do with it.
SUBPROGRAM int open_flow(struct __sk_buff *skb, const struct packet *packet, bool outlived) {
  struct flow_scratch *scratch = get_flow_scratch();
  if (!packet || !scratch)
    return EXIT_UNTOUCHED;
  enum reading found = find_service(skb, packet, outlived);
  bool clashes = found == READ_ABSENT && clashes_with_flow();
  if ((found == READ_ABSENT && !outlived && !clashes) || !is_well_formed(skb, packet))
    return EXIT_UNTOUCHED;

  const struct device *device = find_device(skb->ifindex);
  enum device_flags arrival = device ? device->flags : 0;
  scratch->client_netns = device ? device->peer_netns : -1;
  if (packet->tuple.side == SIDE_INGRESS) {
    // A frame that only crosses a bridge is no Service's, but its replies meet our hooks too.
    if (!(arrival & DEVICE_BRIDGE_PORT) && !is_for_this_node(skb))
      return EXIT_UNTOUCHED;
    scratch->request.origin = origin_of(&packet->tuple.source, arrival);
  }

  if (outlived) {
    if (found == READ_WHOLE && keeps_flow_in_doubt(packet))
      return EXIT_ONWARD;
    end_outlived_flow(packet);
    if (!scratch->replaced.exists && find_key(&packet->tuple))
      return EXIT_ONWARD;
  }
  enum exit exit = choose_destination(skb, found, clashes);
  if (exit != EXIT_ONWARD)
    return exit;
  int number = draft_flow(packet, flags_for(&scratch->request, arrival));
  // Left behind, the entry would fill conntrack, and clash with its own client when that returns.
  if (scratch->eviction.inner.protocol == PROTOCOL_UDP)
    delete_conntrack(skb, &scratch->eviction.inner);
  if (number < 0)
    return refuse_packet(scratch, number == NO_MEMORY ? OUTCOME_DROP_NO_MEMORY
                                                      : OUTCOME_DROP_FLOW_TABLE_FULL);
  return install_flow(skb, scratch);
}
