// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// Route lookups, for packets that we send on ourselves.
#pragma once

#include "tuple.h"

enum { ADDRESS_FAMILY_IPV4 = 2, ADDRESS_FAMILY_IPV6 = 10 };

// Routes `tuple` as if the node itself were sending it: through `ifindex`, unless that is zero.
// `length` is checked against the route's MTU. Returns a BPF_FIB_LKUP_RET_ code.
INLINE long find_route(void *context, struct bpf_fib_lookup *route, const struct tuple *tuple,
                       __u32 ifindex, __u16 length) {
  *route = (struct bpf_fib_lookup){.l4_protocol = tuple->protocol,
                                   .sport = tuple->source_port,
                                   .dport = tuple->destination_port,
                                   .tot_len = length,
                                   .ifindex = ifindex ?: LOOPBACK_IFINDEX};
  if (is_ipv4(&tuple->destination)) {
    route->family = ADDRESS_FAMILY_IPV4;
    route->ipv4_src = tuple->source.words[3];
    route->ipv4_dst = tuple->destination.words[3];
  } else {
    route->family = ADDRESS_FAMILY_IPV6;
    __builtin_memcpy(route->ipv6_src, &tuple->source, sizeof(struct address));
    __builtin_memcpy(route->ipv6_dst, &tuple->destination, sizeof(struct address));
  }
  long result = bpf_fib_lookup(context, route, sizeof(*route), ifindex ? BPF_FIB_LOOKUP_OUTPUT : 0);
  // IPv6 takes the device only as a preference.
  return ifindex && route->ifindex != ifindex ? BPF_FIB_LKUP_RET_UNREACHABLE : result;
}

INLINE bool leads_somewhere(long result) {
  return result == BPF_FIB_LKUP_RET_SUCCESS || result == BPF_FIB_LKUP_RET_NO_NEIGH;
}

// The device that `tuple` would leave through, or zero.
SUBPROGRAM int device_towards(struct __sk_buff *skb, const struct tuple *tuple, __u32 ifindex) {
  enum { ANY_MTU_FITS = 1 };
  struct bpf_fib_lookup route;
  if (!tuple || !leads_somewhere(find_route(skb, &route, tuple, ifindex, ANY_MTU_FITS)))
    return 0;
  return (int)route.ifindex;
}
