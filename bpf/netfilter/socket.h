// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// The node's own sockets. No hook sees their packets before the NAT rules do, so connect() puts
// the tag on the socket. What it cannot tag is left to the table's fallback.
#pragma once

#include "../failover.h"
#include "../socket/eligible.h"
#include "tag.h"

INLINE bool is_for_netfilter(struct bpf_sock_addr *call) {
  return uses_netfilter() && is_node_socket(call);
}

INLINE void untag_socket(struct bpf_sock_addr *call) {
  if (is_tagged(call->sk->priority) && is_node_socket(call))
    set_socket_priority(call, call->sk->priority & TAG_BAND_MASK);
}

// Completes a request whose destination is set, and finds its frontend.
SUBPROGRAM int find_node_frontend(struct bpf_sock_addr *call, struct request *request) {
  if (!request || is_draining())
    return READ_ABSENT;
  struct tuple *tuple = &request->tuple;
  const struct family_settings *family = settings_for(&tuple->destination);
  if (!family)
    return READ_ABSENT;
  request->requester = BY_TAGGED_SOCKET;
  request->origin = ORIGIN_NODE;
  tuple->protocol = call->protocol;
  tuple->side = SIDE_EGRESS;
  tuple->source = bound_address(call->sk, &tuple->destination);
  if (is_unspecified(&tuple->source))
    tuple->source = family->node;
  return find_frontend(tuple, ORIGIN_NODE, &request->frontend);
}

// Under affinity the fallback always picks the same backend. That is good enough, unless BPF
// already holds a session for this client.
INLINE bool fallback_chooses_as_well(struct request *request) {
  const struct backend_set *set = &request->set;
  return set->scheduler == SCHEDULER_RANDOM && !set->schedule_length && !set->watched &&
         (request->affinity_seconds ? !recall_backend(request) : set->count <= FALLBACK_BACKENDS);
}

SUBPROGRAM int tag_socket(struct bpf_sock_addr *call, struct request *request) {
  if (!request)
    return SOCKET_AS_IS;
  enum reading found = find_node_frontend(call, request);
  // A bound socket's sendto() can only take the fallback, and all UDP sockets must share a session.
  if (call->protocol == PROTOCOL_UDP && found == READ_WHOLE &&
      apply_policy(request) == CHOICE_MADE && request->affinity_seconds &&
      fallback_chooses_as_well(request))
    return SOCKET_AS_IS;
  enum choice choice = choose_backend(request, found);
  // A larger priority is a class that the application chose.
  __u32 band = call->sk->priority;
  if (choice == CHOICE_MADE && band <= TAG_BAND_MASK) {
    __u32 tag = tag_for(request->frontend.id, &request->backend, request->masquerade);
    set_socket_priority(call, tag | band);
  }
  // A node-local cache may be listening on a ClusterIP that the node has as its own.
  if (choice != CHOICE_REFUSED || (request->frontend.kind == FRONTEND_CLUSTER_IP &&
                                   is_node_address(&request->tuple.destination)))
    return SOCKET_AS_IS;
  report(request->refusal, &request->tuple, request->frontend.id, NULL);
  // An ICMP error during connect() is not believed until the SYN has been sent again.
  bool fails_now = request->refusal == OUTCOME_DROP_NO_ENDPOINTS && call->protocol == PROTOCOL_TCP;
  return fails_now ? SOCKET_REFUSE : SOCKET_AS_IS;
}

// A tag that sendmsg() sets comes too late for its own datagram. So it is left to the fallback if
// that would choose just as well, and is otherwise translated in the socket.
INLINE bool fallback_will_do(struct request *request) {
  return apply_policy(request) != CHOICE_MADE || fallback_chooses_as_well(request);
}

INLINE bool is_connected_to(const struct bpf_sock *socket, const struct tuple *tuple) {
  const volatile __u32 *words = socket->dst_ip6;
  struct address peer = from_ipv4(socket->dst_ip4);
  if (!is_ipv4(&tuple->destination))
    peer = (struct address){{words[0], words[1], words[2], words[3]}};
  return socket->dst_port == tuple->destination_port && same_address(&peer, &tuple->destination);
}

// A tagged socket that names another frontend would reach the backend of the first. The call
// fails once, and the tag is gone for the next.
SUBPROGRAM int check_tagged_datagram(struct bpf_sock_addr *call, struct request *request) {
  if (!request || is_connected_to(call->sk, &request->tuple))
    return SOCKET_AS_IS;
  untag_socket(call);
  return find_node_frontend(call, request) == READ_ABSENT ? SOCKET_AS_IS : SOCKET_REFUSE;
}
