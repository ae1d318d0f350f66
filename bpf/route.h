// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// Route lookups, for packets that we send on ourselves.
#pragma once

#include "tuple.h"

enum { ADDRESS_FAMILY_IPV4 = 2, ADDRESS_FAMILY_IPV6 = 10, ANY_MTU_FITS = 1 };

// Routes `tuple` as if the node itself were sending it. `length` is checked against the route's
// MTU. Returns a BPF_FIB_LKUP_RET_ code, and leaves the next hop in place of the destination.
INLINE long find_route(void *context, struct bpf_fib_lookup *route, const struct tuple *tuple,
                       __u16 length, __u32 flags) {
  *route = (struct bpf_fib_lookup){.l4_protocol = tuple->protocol,
                                   .sport = tuple->source_port,
                                   .dport = tuple->destination_port,
                                   .tot_len = length,
                                   .ifindex = LOOPBACK_IFINDEX};
  if (is_ipv4(&tuple->destination)) {
    route->family = ADDRESS_FAMILY_IPV4;
    route->ipv4_src = tuple->source.words[3];
    route->ipv4_dst = tuple->destination.words[3];
  } else {
    route->family = ADDRESS_FAMILY_IPV6;
    __builtin_memcpy(route->ipv6_src, &tuple->source, sizeof(struct address));
    __builtin_memcpy(route->ipv6_dst, &tuple->destination, sizeof(struct address));
  }
  return bpf_fib_lookup(context, route, sizeof(*route), flags);
}

INLINE bool leads_somewhere(long result) {
  return result == BPF_FIB_LKUP_RET_SUCCESS || result == BPF_FIB_LKUP_RET_NO_NEIGH;
}

INLINE struct address address_in_route(const __u32 words[4], bool ipv4) {
  return ipv4 ? from_ipv4(words[0]) : (struct address){{words[0], words[1], words[2], words[3]}};
}

// Returns the device that `tuple` would leave through; or the MTU, negated, if `length` is over it;
// or zero if there is no route.
SUBPROGRAM int device_towards(struct __sk_buff *skb, const struct tuple *tuple, __u32 length) {
  struct bpf_fib_lookup route;
  if (!tuple)
    return 0;
  long result = find_route(skb, &route, tuple, length, 0);
  if (result == BPF_FIB_LKUP_RET_FRAG_NEEDED)
    return -route.mtu_result;
  return leads_somewhere(result) ? (int)route.ifindex : 0;
}
