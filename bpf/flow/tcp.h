// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// TCP's state, with conntrack's window checks. A segment that fails them is still translated, for
// the far end to judge, but changes nothing here.
#pragma once

#include "../packet/packet.h"
#include "health.h"

enum end { CLIENT, BACKEND };

// Conntrack's allowance for an acknowledgement that is late.
enum { LATE_ACK_WINDOW = 66000 };
enum { LONGEST_SEGMENT = 0xffff };
// After so long without a packet, the fast path holds no lease on either direction.
enum { FAST_PATH_SILENCE_MS = 2000 };

INLINE bool sequence_after(__u32 a, __u32 b) { return (__s32)(a - b) > 0; }

INLINE __u32 window_of(const struct tcp_peer *peer) { return (__u32)peer->window << peer->scale; }

INLINE bool was_reset(const struct flow *flow) {
  return (flow->peers[CLIENT].marks | flow->peers[BACKEND].marks) & MARK_RESET;
}

// Whether one end has sent something that the other has yet to acknowledge, as when it has
// vanished.
INLINE bool awaits_answer(const struct flow *flow) {
  const struct tcp_peer *client = &flow->peers[CLIENT], *backend = &flow->peers[BACKEND];
  if (flow->protocol != PROTOCOL_TCP)
    return false;
  if (flow->flags & FLOW_LIBERAL)
    return (client->marks | backend->marks) & (MARK_UNANSWERED | MARK_UNCHECKED_RESET);
  return client->next != backend->acknowledged || backend->next != client->acknowledged;
}

INLINE void note_syn(struct tcp_peer *self, const struct packet *packet) {
  self->next = self->limit = packet->sequence_end;
  self->window = packet->window;
  self->scale = packet->scales ? packet->window_scale : 0;
  self->marks = packet->scales ? MARK_SCALES : 0;
}

INLINE bool acknowledges(const struct packet *packet, const struct tcp_peer *self,
                         const struct tcp_peer *peer) {
  __u32 window = window_of(self);
  __u32 late = window > LATE_ACK_WINDOW ? window : LATE_ACK_WINDOW;
  __u32 unseen = peer->marks & MARK_FRAGMENTS ? LONGEST_SEGMENT : 0;
  return (packet->signals & SIGNAL_ACK) &&
         peer->next + unseen - packet->acknowledged <= late + unseen;
}

// The 1 admits a keep-alive or a probe of a closed window.
INLINE bool is_in_window(const struct packet *packet, const struct tcp_peer *self,
                         const struct tcp_peer *peer) {
  return !sequence_after(packet->sequence, self->limit + 1) &&
         !sequence_after(self->next - window_of(peer) - 1, packet->sequence_end) &&
         acknowledges(packet, self, peer);
}

// The backend's part of the handshake. With Fast Open it may acknowledge less than was sent.
INLINE bool track_syn_ack(struct flow *flow, const struct packet *packet) {
  struct tcp_peer *client = &flow->peers[CLIENT], *backend = &flow->peers[BACKEND];
  if (client->next - packet->acknowledged > LATE_ACK_WINDOW)
    return false;
  if (flow->state == FLOW_OPENING && flow->syn_microseconds)
    count_event(flow, EVENT_ANSWER);
  note_syn(backend, packet);
  if (!(client->marks & backend->marks & MARK_SCALES))
    client->scale = backend->scale = 0;
  backend->acknowledged = packet->acknowledged;
  backend->limit += client->window;
  client->acknowledged = packet->sequence_end;
  client->limit = packet->acknowledged + packet->window;
  flow->state = FLOW_REPLIED;
  return true;
}

// A real reset carries the sender's next sequence number, or the one just asked of it. The far end
// ignores any other (RFC 5961), and so must we.
INLINE bool track_reset(struct flow *flow, const struct packet *packet, struct tcp_peer *self,
                        const struct tcp_peer *peer, enum end from) {
  bool liberal = flow->flags & FLOW_LIBERAL;
  bool is_real;
  if (flow->state == FLOW_OPENING)
    is_real = from == CLIENT ? packet->sequence == self->next : acknowledges(packet, self, peer);
  else
    is_real =
        packet->sequence == peer->acknowledged || (!liberal && packet->sequence == self->next);
  if (is_real) {
    if (from == BACKEND && flow->state != FLOW_OPENING && flow->state != FLOW_CLOSED)
      count_event(flow, EVENT_RESET);
    // A reset of a connection that has closed does not cut the backend's TIME_WAIT short.
    if (flow->state != FLOW_CLOSED)
      self->marks |= MARK_RESET;
    flow->state = FLOW_CLOSED;
  } else if (liberal) {
    self->marks |= MARK_UNCHECKED_RESET;
  }
  return is_real;
}

INLINE void track_in_window(struct tcp_peer *self, struct tcp_peer *peer, __u32 sequence_end,
                            __u32 acknowledged, __u16 window) {
  if (sequence_after(sequence_end, self->next))
    self->next = sequence_end;
  if (sequence_after(acknowledged, self->acknowledged))
    self->acknowledged = acknowledged;
  if (window > self->window)
    self->window = window;
  __u32 limit = acknowledged + ((__u32)window << self->scale);
  if (sequence_after(limit, peer->limit))
    peer->limit = limit;
}

INLINE void track_closing(struct flow *flow, enum peer_marks one, enum peer_marks other) {
  if (one & other & MARK_FIN)
    flow->state = FLOW_CLOSED;
  else if (((one | other) & MARK_FIN) && flow->state == FLOW_ESTABLISHED)
    flow->state = FLOW_HALF_CLOSED;
}

// As nf_conntrack_tcp_be_liberal: every segment is accepted. One that is far from an earlier FIN
// shows that FIN to be forged, and reopens the flow.
INLINE void track_liberally(struct flow *flow, struct tcp_peer *self, struct tcp_peer *peer,
                            const struct packet *packet) {
  bool has_data = packet->sequence != packet->sequence_end;
  if (flow->state == FLOW_HALF_CLOSED && (self->marks & MARK_FIN) &&
      !(packet->signals & SIGNAL_FIN) && self->next - packet->sequence_end > LATE_ACK_WINDOW) {
    self->marks &= ~MARK_FIN;
    flow->state = FLOW_ESTABLISHED;
  }
  if (has_data && milliseconds_since(flow->seen) > FAST_PATH_SILENCE_MS)
    self->marks |= MARK_UNANSWERED;
  self->marks &= ~MARK_UNCHECKED_RESET;
  peer->marks &= ~(MARK_UNANSWERED | MARK_UNCHECKED_RESET);
  self->next = packet->sequence_end;
  self->acknowledged = packet->acknowledged;
}

// A SYN in mid-connection is forged, or from a client that has lost its state. It goes to the same
// backend. If that answers with a SYN-ACK, it has lost the connection too, and tracking restarts.
INLINE bool track_syn(struct flow *flow, const struct packet *packet, enum end from) {
  struct tcp_peer *client = &flow->peers[CLIENT], *backend = &flow->peers[BACKEND];
  if (from == CLIENT) {
    bool is_first = flow->state <= FLOW_REPLIED && packet->sequence_end == client->next;
    if (!is_first && !(packet->signals & SIGNAL_ACK))
      client->marks |= MARK_STRAY_SYN;
    return is_first;
  }
  if (!(packet->signals & SIGNAL_ACK))
    return false;
  if (flow->state <= FLOW_REPLIED && track_syn_ack(flow, packet))
    return true;
  if (!(client->marks & MARK_STRAY_SYN) || flow->state == FLOW_OPENING)
    return false;
  // The new SYN's window scale was not recorded, so windows cannot be checked.
  set_flag(flow, FLOW_LIBERAL);
  client->marks = backend->marks = 0;
  flow->state = FLOW_ESTABLISHED;
  return true;
}

// Returns whether the segment belongs to the connection.
INLINE bool track_tcp(struct flow *flow, const struct packet *packet, enum end from) {
  struct tcp_peer *self = &flow->peers[from], *peer = &flow->peers[!from];
  if (packet->signals & SIGNAL_RST)
    return track_reset(flow, packet, self, peer, from);
  if (packet->signals & SIGNAL_SYN)
    return track_syn(flow, packet, from);
  if (flow->state == FLOW_OPENING || !(packet->signals & SIGNAL_ACK))
    return false;

  if (flow->flags & FLOW_LIBERAL)
    track_liberally(flow, self, peer, packet);
  else if (is_in_window(packet, self, peer))
    track_in_window(self, peer, packet->sequence_end, packet->acknowledged, packet->window);
  else
    return false;
  if (packet->fragment)
    self->marks |= MARK_FRAGMENTS;
  if ((peer->marks & MARK_FRAGMENTS) && sequence_after(packet->acknowledged, peer->next))
    peer->next = packet->acknowledged;

  // Only a client that saw the backend's SYN is in the window; a flood with forged sources is not.
  if (from == CLIENT && flow->state == FLOW_REPLIED)
    flow->state = FLOW_ESTABLISHED;
  if (packet->signals & SIGNAL_FIN)
    self->marks |= MARK_FIN;
  track_closing(flow, self->marks, peer->marks);
  return true;
}
