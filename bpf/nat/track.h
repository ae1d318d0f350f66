// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// Follows each flow's life: when it is established, when it is over, and when it must start anew.
#pragma once

#include "../packet/packet.h"
#include "../report.h"
#include "../select/health.h"

enum end { CLIENT, BACKEND };

INLINE bool sequence_after(__u32 a, __u32 b) { return (__s32)(a - b) > 0; }

// A real reset carries the sender's next sequence number, or the one just asked of it. The far end
// ignores any other, and so must we.
INLINE bool reset_is_real(const struct flow *flow, const struct packet *packet,
                          const struct tcp_progress *self, const struct tcp_progress *peer) {
  return packet->sequence == self->next || packet->sequence == peer->acknowledged ||
         (flow->state == FLOW_OPENING && packet->acknowledged == peer->next);
}

INLINE void track_tcp(struct flow *flow, const struct packet *packet, enum end from) {
  struct connection *connection = &flow->connection;
  struct tcp_progress *self = &connection->progress[from], *peer = &connection->progress[!from];
  if (packet->signals & SIGNAL_RST) {
    if (reset_is_real(flow, packet, self, peer))
      flow->state = FLOW_CLOSED;
    return;
  }
  if (!(packet->signals & SIGNAL_ACK))
    return;

  self->acknowledged = packet->acknowledged;
  if (from == BACKEND && (packet->signals & SIGNAL_SYN) && flow->state <= FLOW_REPLIED) {
    self->next = packet->sequence_end;
    flow->state = FLOW_REPLIED;
  } else if (sequence_after(packet->sequence_end, self->next)) {
    self->next = packet->sequence_end;
  }

  // Only a client that saw the backend's SYN knows this number; a flood with forged sources cannot.
  enum { EARLY_DATA = 0xffff };
  if (from == CLIENT && flow->state == FLOW_REPLIED &&
      peer->next - packet->acknowledged <= EARLY_DATA)
    flow->state = FLOW_ESTABLISHED;

  if (packet->signals & SIGNAL_FIN)
    connection->marks[from] |= MARK_FIN;
  if (connection->marks[CLIENT] & connection->marks[BACKEND] & MARK_FIN)
    flow->state = FLOW_CLOSED;
  else if ((packet->signals & SIGNAL_FIN) && flow->state == FLOW_ESTABLISHED)
    flow->state = FLOW_HALF_CLOSED;
}

INLINE void track_exchange(struct flow *flow, enum end from) {
  if (flow->state == (from == BACKEND ? FLOW_OPENING : FLOW_REPLIED))
    flow->state++;
}

// Each end's `next` holds the verification tag that it sends.
INLINE void track_sctp(struct flow *flow, const struct packet *packet, enum end from) {
  struct tcp_progress *progress = flow->connection.progress;
  if (packet->signals & SIGNAL_RST) {
    if (flow->state < FLOW_ESTABLISHED || packet->sequence == progress[CLIENT].next ||
        packet->sequence == progress[BACKEND].next)
      flow->state = FLOW_CLOSED;
  } else if ((packet->signals & SIGNAL_ACK) && flow->state < FLOW_ESTABLISHED) {
    progress[from].next = packet->sequence;
    track_exchange(flow, from);
  }
}

INLINE void track_connection_from(struct flow *flow, const struct packet *packet, enum end from) {
  if (packet->tuple.protocol == PROTOCOL_TCP)
    track_tcp(flow, packet, from);
  else
    track_sctp(flow, packet, from);
}

SUBPROGRAM int track_connection(struct flow *flow, const struct packet *packet, enum end from) {
  if (!flow || !packet)
    return 0;
  if (from == CLIENT) {
    track_connection_from(flow, packet, CLIENT);
    return 0;
  }
  track_connection_from(flow, packet, BACKEND);
  if (flow->connection.marks[CLIENT] & MARK_STRAY_SYN)
    flow->connection.marks[CLIENT] &= ~MARK_STRAY_SYN;
  return 0;
}

INLINE void track_packet(struct flow *flow, const struct packet *packet, enum end from,
                         instant at) {
  flow->seen = at;
  __sync_fetch_and_add(&flow->connection.uncounted, one_packet_of(packet->length));
  if (packet->tuple.protocol == PROTOCOL_UDP)
    track_exchange(flow, from);
  else
    track_connection(flow, packet, from);
}

// Passes on what a packet says about the backend. `before` is the flow's state before the packet.
INLINE void track_backend(struct flow *flow, const struct tuple *client,
                          const struct packet *packet, enum end from, enum flow_state before) {
  if (flow->state == FLOW_CLOSED)
    release_load(flow);
  if (from == CLIENT || !(flow->flags & FLOW_WATCHED))
    return;
  if (!(packet->signals & SIGNAL_RST))
    note_answer(&flow->connection, client, before == FLOW_OPENING);
  else if (before == FLOW_OPENING)
    note_refusal(&flow->connection, &client->source);
}

// A SYN in mid-connection is from a client that has lost its state, or is forged. It goes to the
// old backend, whose answer settles which; only if there is no answer does the next one move on.
INLINE bool stray_syn_went_unanswered(struct flow *flow) {
  if (!(flow->connection.marks[CLIENT] & MARK_STRAY_SYN)) {
    flow->connection.marks[CLIENT] |= MARK_STRAY_SYN;
    return false;
  }
  return older_than(flow->seen, 500 * MILLISECOND);
}

INLINE bool lost_its_backend(struct connection *connection) {
  const volatile struct counter *removals = array_element(&member_removals, 0);
  __u32 so_far = removals ? removals->count : 0;
  if (connection->udp.removals_seen == so_far)
    return false;
  if (!still_serves(connection->id, &connection->backend))
    return true;
  connection->udp.removals_seen = so_far;
  return false;
}

INLINE bool outlives_udp_flow(struct flow *flow, const struct packet *packet) {
  struct connection *connection = &flow->connection;
  if (connection->udp.stand_in_label != packet->stand_in_label)
    return true;
  // The node's own netfilter flows are translated before any hook, and moved by the agent.
  if (!connection->id || ((flow->flags & FLOW_NETFILTER) && packet->tuple.side == SIDE_EGRESS))
    return false;
  return lost_its_backend(connection) ||
         ((flow->flags & FLOW_WATCHED) && is_given_up_on(connection, &packet->tuple.source));
}

// Whether a client's packet should get a new flow in place of the one that it matches.
INLINE bool outlives_flow(struct flow *flow, const struct packet *packet) {
  struct connection *connection = &flow->connection;
  if (packet->tuple.protocol == PROTOCOL_UDP)
    return outlives_udp_flow(flow, packet);
  if (!may_open_flow(packet))
    return false;
  if (flow->state == FLOW_REPLIED)
    return packet->tuple.protocol == PROTOCOL_TCP &&
           sequence_after(packet->sequence_end, connection->progress[CLIENT].next);
  return flow->state != FLOW_ESTABLISHED || stray_syn_went_unanswered(flow);
}
