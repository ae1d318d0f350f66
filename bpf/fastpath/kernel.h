// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// The kernel state that the fast path needs and no helper gives. All of it is read with
// bpf_probe_read_kernel, which is safe on any address. A kernel in lockdown refuses that helper, so
// each reader first checks `options.is_locked_down`, and the verifier never comes to the call.
#pragma once

#include <linux/if_ether.h>

#include <bpf/bpf_core_read.h>

#include "../base.h"

enum nf_hook_ops_type___fast { NF_HOOK_OP_BPF = 2 };

#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)
struct nf_hook_ops___fast {
  enum nf_hook_ops_type___fast hook_ops_type : 8;
};
struct nf_hook_entry___fast {
  void *priv;
};
struct nf_hook_entries___fast {
  __u16 num_hook_entries;
  struct nf_hook_entry___fast hooks[];
};
struct netns_nf___fast {
  struct nf_hook_entries___fast *hooks_ipv4[5];
  struct nf_hook_entries___fast *hooks_ipv6[5];
};
struct netns_ipv4___fast {
  unsigned int fib_rules_require_fldissect;
};
struct netns_ipv6___fast {
  unsigned int fib6_rules_require_fldissect;
};
struct net___fast {
  struct netns_nf___fast nf;
  struct netns_ipv4___fast ipv4;
  struct netns_ipv6___fast ipv6;
};
struct inet6_dev___fast {
  struct {
    __s32 mtu6;
  } cnf;
};
struct net_device___fast {
  unsigned int mtu;
  struct inet6_dev___fast *ip6_ptr;
  struct {
    struct net___fast *net;
  } nd_net;
};
struct dst_entry___fast {
  struct net_device___fast *dev;
  unsigned long _metrics;
  unsigned long expires;
};
struct sk_buff___fast {
  unsigned long _skb_refdst;
  struct sk_buff___fast *next;
  struct net_device___fast *dev;
  unsigned long _nfct;
  unsigned char *head;
  unsigned char *data;
  __u16 network_header;
  __u8 ipvs_property : 1;
};
#pragma clang attribute pop

// Finds an entry that a lookup cannot: one in a zone, or on a kernel without the lookup.
INLINE bool may_be_tracked(struct __sk_buff *skb) {
  enum { INFO_BITS = 7 };
  unsigned long entry = 0;
  if (!bpf_core_field_exists(((struct sk_buff___fast *)skb)->_nfct))
    return false;
  return options.is_locked_down ||
         bpf_core_read(&entry, sizeof(entry), &((struct sk_buff___fast *)skb)->_nfct) ||
         entry > INFO_BITS;
}

// IPVS sends packets on through the input and output chains, and counts them.
SUBPROGRAM int was_sent_by_ipvs(struct __sk_buff *skb) {
  const struct sk_buff___fast *own = (void *)skb;
  return !options.is_locked_down && bpf_core_field_exists(own->ipvs_property) &&
         BPF_CORE_READ_BITFIELD_PROBED(own, ipvs_property);
}

INLINE __u32 lower_of(__u32 mtu, __u32 other) { return other && other < mtu ? other : mtu; }

// For a packet at egress: the MTU of the route that it took, and of its devices. A lookup of our
// own would miss a rule that routes by mark. Zero if it cannot be told.
SUBPROGRAM int path_mtu(struct __sk_buff *skb, bool was_routed) {
  enum { NO_REFERENCE = 1, METRICS_FLAGS = 3, MTU_METRIC = 1 };
  __u32 mtu = 0, metric = 0;
  bpf_check_mtu(skb, 0, &mtu, 0, 0);
  if (!was_routed)
    return (int)mtu;
  if (options.is_locked_down)
    return 0;
  // NOLINTBEGIN(performance-no-int-to-ptr)
  const struct dst_entry___fast *route =
      (void *)(BPF_CORE_READ((struct sk_buff___fast *)skb, _skb_refdst) & ~(__u64)NO_REFERENCE);
  // A route that expires may have learned a path's MTU.
  if (!route || BPF_CORE_READ(route, expires))
    return 0;
  const __u32 *metrics = (void *)(BPF_CORE_READ(route, _metrics) & ~(__u64)METRICS_FLAGS);
  // NOLINTEND(performance-no-int-to-ptr)
  bpf_probe_read_kernel(&metric, sizeof(metric), metrics + MTU_METRIC);
  const struct net_device___fast *device = BPF_CORE_READ(route, dev);
  __u32 of_device = skb->protocol == bpf_htons(ETH_P_IP) ? BPF_CORE_READ(device, mtu)
                                                         : BPF_CORE_READ(device, ip6_ptr, cnf.mtu6);
  return (int)lower_of(lower_of(mtu, metric), of_device);
}

// Whether a policy routing rule in the skb's namespace looks at ports or protocols.
SUBPROGRAM int routes_by_ports(struct __sk_buff *skb) {
  if (options.is_locked_down)
    return true;
  const struct net___fast *net = BPF_CORE_READ((struct sk_buff___fast *)skb, dev, nd_net.net);
  if (skb->protocol == bpf_htons(ETH_P_IP))
    return bpf_core_field_exists(net->ipv4.fib_rules_require_fldissect) &&
           BPF_CORE_READ(net, ipv4.fib_rules_require_fldissect);
  return bpf_core_field_exists(net->ipv6.fib6_rules_require_fldissect) &&
         BPF_CORE_READ(net, ipv6.fib6_rules_require_fldissect);
}

// Whether the skb at this address waits to be received: in a NAPI batch, a backlog or a tunnel
// device's queue. In a qdisc or a socket its data starts elsewhere. If the skb has been freed and
// reused, a wrong yes only sends one more packet across the stack.
SUBPROGRAM int is_in_receive_queue(__u64 address) {
  const struct sk_buff___fast *skb = (void *)address; // NOLINT(performance-no-int-to-ptr)
  return !options.is_locked_down && BPF_CORE_READ(skb, next) &&
         BPF_CORE_READ(skb, data) == BPF_CORE_READ(skb, head) + BPF_CORE_READ(skb, network_header);
}

// `address` is that of a `struct nf_hook_entries`.
SUBPROGRAM int has_bpf_hook(__u64 address) {
  enum { MOST_HOOKS = 128 };
  if (options.is_locked_down)
    return true;
  const struct nf_hook_entries___fast *entries = (void *)address; // NOLINT(*-no-int-to-ptr)
  __u32 count = BPF_CORE_READ(entries, num_hook_entries);
  // Pointers to the hooks' registrations follow the last hook.
  const void *next = (const void *)entries + bpf_core_field_offset(entries->hooks) +
                     (__u64)count * bpf_core_type_size(struct nf_hook_entry___fast);
  for (__u32 i = 0; i < MOST_HOOKS && i < count; i++) {
    const struct nf_hook_ops___fast *ops = NULL;
    bpf_probe_read_kernel((void *)&ops, sizeof(void *), next + i * sizeof(void *));
    if (BPF_CORE_READ_BITFIELD_PROBED(ops, hook_ops_type) == NF_HOOK_OP_BPF)
      return true;
  }
  return false;
}

// Returns a bit for each netfilter hook of the skb's namespace that has a BPF program. A list of
// BPF links would not do: it does not say which namespace a link is in. The next bit means
// that the hooks cannot be read.
INLINE __u32 hooks_with_bpf(struct __sk_buff *skb) {
  enum { HOOKS = 5 };
  if (options.is_locked_down)
    return 1 << HOOKS;
  const struct net___fast *net = BPF_CORE_READ((struct sk_buff___fast *)skb, dev, nd_net.net);
  __u64 ipv4[HOOKS] = {}, ipv6[HOOKS] = {};
  bpf_core_read(ipv4, sizeof(ipv4), &net->nf.hooks_ipv4);
  bpf_core_read(ipv6, sizeof(ipv6), &net->nf.hooks_ipv6);
  __u32 found = 0;
  for (int hook = 0; hook < HOOKS; hook++)
    found |= ((has_bpf_hook(ipv4[hook]) | has_bpf_hook(ipv6[hook])) & 1) << hook;
  return found;
}
