// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// The conntrack entries that carry netfilter NAT's connections.
#pragma once

#include "../flow/kernel.h"

extern int bpf_ct_change_timeout(struct nf_conn *entry, __u32 milliseconds) __ksym __weak;

enum { CONNTRACK_STATUS_SEEN_REPLY = 1 << 1 };

#define END_OF(end, like)                                                                          \
  ({                                                                                               \
    struct address address_ = {                                                                    \
        {(end).u3.all[0], (end).u3.all[1], (end).u3.all[2], (end).u3.all[3]}};                     \
    (struct backend){is_ipv4(like) ? from_ipv4(address_.words[0]) : address_, (end).u.all, 0};     \
  })

// Returns whether conntrack has an entry with this tuple, in either direction.
SUBPROGRAM int read_conntrack(struct __sk_buff *skb, const struct tuple *tuple,
                              struct conntrack_entry *out) {
  if (!tuple || !out)
    return false;
  *out = (struct conntrack_entry){};
  if (!options.has_conntrack)
    return false;
  struct bpf_sock_tuple wanted = {};
  __u32 size = to_sock_tuple(&wanted, tuple);
  struct bpf_ct_opts query = {.netns_id = BPF_F_CURRENT_NETNS, .l4proto = tuple->protocol};
  struct nf_conn *entry = bpf_skb_ct_lookup(skb, &wanted, size, &query, sizeof(query));
  if (!entry)
    return false;
  out->exists = true;
  out->frontend = END_OF(entry->tuplehash[0].tuple.dst, &tuple->source);
  out->backend = END_OF(entry->tuplehash[CONNTRACK_REPLY_DIRECTION].tuple.src, &tuple->source);
  out->is_reply = query.dir == CONNTRACK_REPLY_DIRECTION;
  out->is_translated = entry->status & CONNTRACK_STATUS_DNAT;
  out->is_answered = entry->status & CONNTRACK_STATUS_SEEN_REPLY;
  bpf_ct_release(entry);
  return true;
}

// NAT rules run only for a packet with no entry. BPF cannot delete one, but a lookup that meets an
// expired entry does.
SUBPROGRAM int delete_conntrack(struct __sk_buff *skb, const struct tuple *tuple) {
  if (!tuple || !options.has_conntrack)
    return 0;
  struct bpf_sock_tuple wanted = {};
  __u32 size = to_sock_tuple(&wanted, tuple);
  struct bpf_ct_opts query = {.netns_id = BPF_F_CURRENT_NETNS, .l4proto = tuple->protocol};
  struct nf_conn *entry = bpf_skb_ct_lookup(skb, &wanted, size, &query, sizeof(query));
  if (!entry)
    return 0;
  bpf_ct_change_timeout(entry, 0);
  bpf_ct_release(entry);
  conntrack_use(skb, tuple, NULL);
  return 0;
}
