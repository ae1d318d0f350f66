// Behaves as the filters of aws/aws-network-policy-agent (pkg/ebpf/c) do. Both directions share a
// table of flows, a new flow is judged by its peer's address, and the verdict ends the tc chain.
#include <linux/bpf.h>
#include <linux/if_ether.h>
#include <linux/in.h>
#include <linux/ip.h>
#include <linux/ipv6.h>
#include <linux/pkt_cls.h>

#include <bpf/bpf_endian.h>
#include <bpf/bpf_helpers.h>

// IPv4 addresses are IPv4-mapped.
struct end {
  __be32 address[4];
  __be16 port;
  __u16 protocol;
};

struct flow {
  struct end from, to;
};

struct prefix {
  __u32 length;
  __be32 address[4];
};

struct {
  __uint(type, BPF_MAP_TYPE_LRU_HASH);
  __uint(max_entries, 16384);
  __type(key, struct flow);
  __type(value, __u8);
} flows SEC(".maps");

struct allow_list {
  __uint(type, BPF_MAP_TYPE_LPM_TRIE);
  __uint(max_entries, 64);
  __uint(map_flags, BPF_F_NO_PREALLOC);
  __type(key, struct prefix);
  __type(value, __u8);
};

struct allow_list ingress SEC(".maps");
struct allow_list egress SEC(".maps");

// False for anything but TCP and UDP.
static __always_inline _Bool read_flow(struct __sk_buff *skb, struct flow *flow) {
  __u32 transport = ETH_HLEN;
  if (skb->protocol == bpf_htons(ETH_P_IP)) {
    struct iphdr ip;
    if (bpf_skb_load_bytes(skb, ETH_HLEN, &ip, sizeof(ip)))
      return 0;
    flow->from.address[2] = flow->to.address[2] = bpf_htonl(0xffff);
    flow->from.address[3] = ip.saddr;
    flow->to.address[3] = ip.daddr;
    flow->from.protocol = flow->to.protocol = ip.protocol;
    transport += ip.ihl * 4;
  } else if (skb->protocol == bpf_htons(ETH_P_IPV6)) {
    struct ipv6hdr ip;
    if (bpf_skb_load_bytes(skb, ETH_HLEN, &ip, sizeof(ip)))
      return 0;
    __builtin_memcpy(flow->from.address, &ip.saddr, sizeof(ip.saddr));
    __builtin_memcpy(flow->to.address, &ip.daddr, sizeof(ip.daddr));
    flow->from.protocol = flow->to.protocol = ip.nexthdr;
    transport += sizeof(ip);
  }
  if (flow->to.protocol != IPPROTO_TCP && flow->to.protocol != IPPROTO_UDP)
    return 0;
  return !bpf_skb_load_bytes(skb, transport, &flow->from.port, sizeof(__be16)) &&
         !bpf_skb_load_bytes(skb, transport + sizeof(__be16), &flow->to.port, sizeof(__be16));
}

static __always_inline int judge(struct __sk_buff *skb, struct allow_list *allowed) {
  struct flow flow = {};
  if (!read_flow(skb, &flow))
    return TC_ACT_OK;
  struct flow reply = {.from = flow.to, .to = flow.from};
  if (bpf_map_lookup_elem(&flows, &flow) || bpf_map_lookup_elem(&flows, &reply))
    return TC_ACT_OK;

  struct prefix peer = {.length = 128};
  const struct end *far = allowed == &ingress ? &flow.from : &flow.to;
  __builtin_memcpy(peer.address, far->address, sizeof(peer.address));
  __u8 *entry = bpf_map_lookup_elem(allowed, &peer);
  if (!entry)
    return TC_ACT_SHOT;
  bpf_map_update_elem(&flows, &flow, entry, BPF_ANY);
  return TC_ACT_OK;
}

SEC("tc")
int to_pod(struct __sk_buff *skb) { return judge(skb, &ingress); }

SEC("tc")
int from_pod(struct __sk_buff *skb) { return judge(skb, &egress); }
