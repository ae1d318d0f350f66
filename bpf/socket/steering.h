// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// What a connected socket asked for, and where it was sent in its place. It lives with the socket.
#pragma once

#include "../tuple.h"

struct steering {
  struct frontend_key frontend;
  struct backend peer;
  // The peer is the stand-in address, and the packet path picks the backend.
  __u32 stands_in;
};

struct {
  __uint(type, BPF_MAP_TYPE_SK_STORAGE);
  __type(key, int);
  __type(value, struct steering);
  __uint(map_flags, BPF_F_NO_PREALLOC);
} steerings SEC(".maps");

// The steering of the socket that sent this packet, if the packet follows it.
INLINE const struct steering *steering_of_packet(struct __sk_buff *skb, const struct tuple *tuple) {
  struct bpf_sock *socket = skb->sk;
  if (socket)
    socket = bpf_sk_fullsock(socket);
  const struct steering *steering = socket ? bpf_sk_storage_get(&steerings, socket, NULL, 0) : NULL;
  return steering && is_backend(&steering->peer, &tuple->destination, tuple->destination_port)
             ? steering
             : NULL;
}
