// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// VXLAN over IPv4, in place of the kernel's device. What that device and the stack did to one
// packet for a peer, or from one, is leased like a flow. It needs nothing of conntrack, so it also
// serves the packets of a Service that cross the stack: handshakes, and DNS queries.
#pragma once

#include "egress.h"
#include "hold.h"
#include "replay.h"

struct outer_headers {
  struct ethhdr ethernet;
  struct iphdr ip;
  struct udphdr udp;
  __be32 vxlan_flags;
  __be32 vni;
  struct ethhdr inner;
} __attribute__((packed, aligned(2)));

enum {
  VXLAN_OVERHEAD = sizeof(struct outer_headers) - ETH_HLEN,
  VXLAN_HAS_VNI = 0x08000000,
  TUNNEL_SLOTS = 1024,
};

struct tunnel_key {
  // The VXLAN device on the way out, and the uplink on the way in.
  __u32 ifindex;
  __u32 mark;
  __u32 inner_addresses[3];
  // On the way in only.
  __be32 peer;
  __be32 local;
  __be32 vni;
  __be16 port;
  __u16 pad[3];
} __attribute__((aligned(8)));

struct tunnel_action {
  // The uplink on the way out, and the VXLAN device on the way in.
  __u32 ifindex;
  __u32 mark;
  // On the way out only: `struct outer_headers`.
  __u64 headers[sizeof(struct outer_headers) / sizeof(__u64)];
};

struct tunnel {
  struct tunnel_key key;
  struct lease lease;
  struct tunnel_action action;
  // As in `struct fast_flow`.
  __u64 sum;
  __u16 next_id;
};

struct tunnel_sample {
  struct tunnel_key key;
  // As in `struct sample`.
  __u64 task;
  __u32 epoch;
  __u32 length;
  __u32 priority;
  __u8 serial;
};

enum tunnel_way { TUNNEL_OUT, TUNNEL_IN };

MAP(tunnels, ARRAY, __u32, struct tunnel, TUNNEL_SLOTS, 0);
MAP(tunnel_samples, PERCPU_ARRAY, __u32, struct tunnel_sample, 2, 0);

INLINE const struct tunnel_device *tunnel_device(const struct fast_settings *fast, __u32 ifindex) {
  for (int i = 0; i < FAST_TUNNEL_DEVICES; i++)
    if (fast->tunnels[i].ifindex == ifindex)
      return &fast->tunnels[i];
  return NULL;
}

INLINE bool is_tunnelled(const struct fast_settings *fast, const struct segment *outer) {
  if (is_tcp(outer) || outer->ipv6)
    return false;
  for (int i = 0; i < FAST_TUNNEL_DEVICES; i++)
    if (fast->tunnels[i].port == outer->tuple.destination_port)
      return true;
  return false;
}

// A key has two slots. Returns the second if it is in neither.
INLINE struct tunnel *tunnel_for(const struct tunnel_key *key) {
  __u32 index = HASH_OF(key) % TUNNEL_SLOTS;
  struct tunnel *first = array_element(&tunnels, index);
  return first && SAME(&first->key, key) ? first : array_element(&tunnels, index ^ 1);
}

// Returns the tunnel, with a copy of its action, if its lease covers a packet of this length.
INLINE struct tunnel *find_tunnel(const struct fast_settings *fast, const struct tunnel_key *key,
                                  __u32 length, struct tunnel_action *action) {
  struct tunnel *tunnel = tunnel_for(key);
  return tunnel && SAME(&tunnel->key, key) &&
                 covers(&tunnel->lease, fast->epoch, length, now_cheaply()) &&
                 copy_and_sum(action, &tunnel->action, sizeof(*action)) + SUM_OF(key) == tunnel->sum
             ? tunnel
             : NULL;
}

INLINE void sample_tunnel(struct __sk_buff *skb, const struct fast_settings *fast,
                          const struct tunnel_key *key, __u32 length, enum tunnel_way way) {
  struct tunnel_sample *sample = array_element(&tunnel_samples, way);
  struct egress_state *egress = get_egress_state();
  if (!sample || !egress || !may_learn(fast, now_cheaply()))
    return;
  // The kernel decapsulates in batches, so any packet of a run from one peer will do.
  if (way == TUNNEL_OUT || !SAME(&sample->key, key) || sample->epoch != fast->epoch)
    sample->serial++;
  sample->key = *key;
  sample->epoch = fast->epoch;
  sample->length = length;
  sample->priority = skb->priority;
  sample->task = bpf_get_current_task();
  if (way == TUNNEL_OUT)
    watch_for_copies(&egress->tunnel, skb->len + VXLAN_OVERHEAD);
  set_label(skb, (way == TUNNEL_OUT ? LABEL_ENCAPSULATING : LABEL_DECAPSULATING) | sample->serial);
}

INLINE bool is_plain_vxlan(struct frame frame) {
  const struct outer_headers *outer = frame.start;
  return (void *)(outer + 1) <= frame.end && outer->vxlan_flags == bpf_htonl(VXLAN_HAS_VNI);
}

INLINE __u16 sum_ip_header(const struct outer_headers *outer) {
  return fold(sum_words((const void *)outer + ETH_HLEN, sizeof(struct iphdr)));
}

// Runs where a sample leaves the kernel's VXLAN: in the uplink's egress hook, or in the VXLAN
// device's ingress hook.
SUBPROGRAM int learn_tunnel(struct __sk_buff *skb, __u32 label) {
  bool is_out = label & LABEL_ENCAPSULATING;
  const struct fast_settings *fast = get_fast_settings();
  struct tunnel_sample *sample = array_element(&tunnel_samples, is_out ? TUNNEL_OUT : TUNNEL_IN);
  if (!fast || !sample || sample->serial != (label & LABEL_SERIAL))
    return 0;
  struct tunnel_key key = sample->key;
  struct tunnel_action action = {.ifindex = skb->ifindex, .mark = skb->mark};
  struct frame frame = FRAME_OF(skb);
  struct segment outer;
  if (is_out) {
    const struct egress_state *egress = get_egress_state();
    // A copy means that the device sends such packets to several peers.
    if (!egress || egress->tunnel.ifindex || egress->tunnel.length != skb->len ||
        sample->task != bpf_get_current_task())
      return 0;
    if (!read_segment(frame, ETH_HLEN, skb->protocol, &outer) || !is_tunnelled(fast, &outer) ||
        !is_plain_vxlan(frame) || skb->vlan_present || skb->priority != sample->priority ||
        !(bypass_flags_of(skb->ifindex) & BYPASS_TO) || tunnel_device(fast, skb->ifindex) ||
        bpf_skb_load_bytes(skb, 0, action.headers, sizeof(action.headers)) ||
        !read_link_addresses(frame, VXLAN_OVERHEAD, key.inner_addresses))
      return 0;
  } else if (!tunnel_device(fast, skb->ifindex) || !(bypass_flags_of(key.ifindex) & BYPASS_FROM) ||
             !read_link_addresses(frame, 0, key.inner_addresses)) {
    return 0;
  } else {
    outer.tuple = (struct tuple){.source = from_ipv4(key.peer),
                                 .destination = from_ipv4(key.local),
                                 .source_port = key.port,
                                 .destination_port = key.port,
                                 .protocol = PROTOCOL_UDP};
  }
  if (find_hold(&outer.tuple, &outer.tuple, key.ifindex, skb->ifindex, TRAFFIC_TUNNEL) !=
      FAST_HOLDS)
    return 0;

  struct tunnel *tunnel = SAME(&key, &sample->key) ? tunnel_for(&key) : NULL;
  instant at = now_cheaply();
  if (tunnel && !SAME(&tunnel->key, &key) && at < tunnel->lease.until) {
    tunnel = array_element(&tunnels, HASH_OF(&key) % TUNNEL_SLOTS);
    if (tunnel && at < tunnel->lease.until)
      return 0;
  }
  if (!tunnel)
    return 0;
  tunnel->lease.until = 0;
  memory_fence();
  tunnel->key = key;
  tunnel->action = action;
  tunnel->sum = SUM_OF(&action) + SUM_OF(&key);
  start_lease(&tunnel->lease, fast, sample->epoch, sample->length, at);
  return 0;
}
