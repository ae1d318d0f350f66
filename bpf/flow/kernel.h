// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// Asks the kernel's own tables, conntrack and sockets, whether a tuple is in use.
#pragma once

#include "../tuple.h"

// As much of conntrack's types as we read. The loader finds the real offsets.
#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)
union nf_inet_addr {
  __u32 all[4];
};
union nf_conntrack_man_proto {
  __be16 all;
};
struct nf_conntrack_man {
  union nf_inet_addr u3;
  union nf_conntrack_man_proto u;
};
struct nf_conntrack_tuple {
  struct nf_conntrack_man src;
  struct {
    union nf_inet_addr u3;
    union {
      __be16 all;
    } u;
  } dst;
};
struct nf_conntrack_tuple_hash {
  struct nf_conntrack_tuple tuple;
};
struct ip_ct_tcp {
  __u8 state;
};
union nf_conntrack_proto {
  struct ip_ct_tcp tcp;
};
struct nf_conn {
  struct nf_conntrack_tuple_hash tuplehash[2];
  unsigned long status;
  union nf_conntrack_proto proto;
};
#pragma clang attribute pop

struct bpf_ct_opts {
  __s32 netns_id;
  __s32 error;
  __u8 l4proto;
  __u8 dir;
  __u8 reserved[2];
};

extern struct nf_conn *bpf_skb_ct_lookup(struct __sk_buff *skb, struct bpf_sock_tuple *tuple,
                                         __u32 tuple_size, struct bpf_ct_opts *opts,
                                         __u32 opts_size) __ksym __weak;
extern void bpf_ct_release(struct nf_conn *entry) __ksym __weak;

enum {
  CONNTRACK_REPLY_DIRECTION = 1,
  CONNTRACK_STATUS_SNAT = 1 << 4,
  CONNTRACK_STATUS_DNAT = 1 << 5
};

INLINE __u32 to_sock_tuple(struct bpf_sock_tuple *out, const struct tuple *tuple) {
  if (is_ipv4(&tuple->destination)) {
    out->ipv4.saddr = tuple->source.words[3];
    out->ipv4.daddr = tuple->destination.words[3];
    out->ipv4.sport = tuple->source_port;
    out->ipv4.dport = tuple->destination_port;
    return sizeof(out->ipv4);
  }
  __builtin_memcpy(out->ipv6.saddr, &tuple->source, sizeof(struct address));
  __builtin_memcpy(out->ipv6.daddr, &tuple->destination, sizeof(struct address));
  out->ipv6.sport = tuple->source_port;
  out->ipv6.dport = tuple->destination_port;
  return sizeof(out->ipv6);
}

// The caller releases the entry. `query` then says which direction the tuple is.
INLINE struct nf_conn *find_conntrack(struct __sk_buff *skb, const struct tuple *tuple,
                                      struct bpf_ct_opts *query) {
  if (!tuple || !options.has_conntrack)
    return NULL;
  struct bpf_sock_tuple wanted = {};
  __u32 size = to_sock_tuple(&wanted, tuple);
  *query = (struct bpf_ct_opts){.netns_id = BPF_F_CURRENT_NETNS, .l4proto = tuple->protocol};
  return bpf_skb_ct_lookup(skb, &wanted, size, query, sizeof(*query));
}

struct conntrack_entry {
  // Where the first packet came from, where it was addressed, and where netfilter sent it.
  struct backend client;
  struct backend frontend;
  struct backend backend;
  bool exists;
  // The tuple that found it is that of the answers.
  bool is_reply;
  bool is_translated;
  bool is_answered;
};

enum conntrack_use { CONNTRACK_NONE, CONNTRACK_REQUEST, CONNTRACK_REPLY, CONNTRACK_TRANSLATED };

// For a request that netfilter translates, `target` (which may be null) receives where it goes.
SUBPROGRAM int conntrack_use(struct __sk_buff *skb, const struct tuple *tuple,
                             struct backend *target) {
  struct bpf_ct_opts query;
  struct nf_conn *entry = find_conntrack(skb, tuple, &query);
  if (!entry)
    return CONNTRACK_NONE;

  enum conntrack_use use = CONNTRACK_REQUEST;
  if (query.dir == CONNTRACK_REPLY_DIRECTION) {
    use = CONNTRACK_REPLY;
  } else if (target && (entry->status & CONNTRACK_STATUS_DNAT)) {
    use = CONNTRACK_TRANSLATED;
#define REPLIER entry->tuplehash[CONNTRACK_REPLY_DIRECTION].tuple.src
    struct address address = {
        {REPLIER.u3.all[0], REPLIER.u3.all[1], REPLIER.u3.all[2], REPLIER.u3.all[3]}};
    target->address = is_ipv4(&tuple->source) ? from_ipv4(address.words[0]) : address;
    target->port = REPLIER.u.all;
#undef REPLIER
  }
  bpf_ct_release(entry);
  return use;
}

// Whether conntrack has an entry with this tuple that a new connection could not take over.
SUBPROGRAM int conntrack_holds(struct __sk_buff *skb, const struct tuple *tuple) {
  enum { TCP_CONNTRACK_TIME_WAIT = 7, TCP_CONNTRACK_CLOSE = 8 };
  struct bpf_ct_opts query;
  struct nf_conn *entry = find_conntrack(skb, tuple, &query);
  if (!entry)
    return false;
  __u8 state = entry->proto.tcp.state;
  bpf_ct_release(entry);
  return tuple->protocol != PROTOCOL_TCP ||
         (state != TCP_CONNTRACK_TIME_WAIT && state != TCP_CONNTRACK_CLOSE);
}

// Whether the entry with this tuple has any of these status bits, even if it has closed.
SUBPROGRAM int conntrack_has(struct __sk_buff *skb, const struct tuple *tuple, __u32 status) {
  struct bpf_ct_opts query;
  struct nf_conn *entry = find_conntrack(skb, tuple, &query);
  if (!entry)
    return false;
  bool has_status = entry->status & status;
  bpf_ct_release(entry);
  return has_status;
}

INLINE bool conntrack_translates(struct __sk_buff *skb, const struct tuple *tuple) {
  return conntrack_has(skb, tuple, CONNTRACK_STATUS_SNAT | CONNTRACK_STATUS_DNAT);
}

// SOCKET_CLOSED is a TCP connection in TIME_WAIT.
enum socket_use { SOCKET_NONE, SOCKET_WILDCARD, SOCKET_BOUND, SOCKET_CLOSED, SOCKET_CONNECTED };

// What kind of socket would receive a packet with this tuple, in a namespace given by its id.
SUBPROGRAM int socket_use(struct __sk_buff *skb, const struct tuple *tuple, __s32 netns) {
  if (!tuple || tuple->protocol == PROTOCOL_SCTP)
    return SOCKET_NONE;
  struct bpf_sock_tuple wanted = {};
  __u32 size = to_sock_tuple(&wanted, tuple);
  struct bpf_sock *socket = tuple->protocol == PROTOCOL_TCP
                                ? bpf_sk_lookup_tcp(skb, &wanted, size, netns, 0)
                                : bpf_sk_lookup_udp(skb, &wanted, size, netns, 0);
  if (!socket)
    return SOCKET_NONE;
  enum socket_use use = socket->state == BPF_TCP_TIME_WAIT ? SOCKET_CLOSED : SOCKET_CONNECTED;
  // An IPv6 socket that is bound to an address has a placeholder in `src_ip4`.
  if (socket->state == BPF_TCP_LISTEN || socket->state == BPF_TCP_CLOSE)
    use = socket->src_ip4 ? SOCKET_BOUND : SOCKET_WILDCARD;
  bpf_sk_release(socket);
  return use;
}
