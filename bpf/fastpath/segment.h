// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// Reads the only packets that the fast path handles: whole TCP or UDP, with no IP options or
// extension headers. GSO is fine.
#pragma once

#include <linux/if_ether.h>

#include "../packet/checksum.h"
#include "../packet/headers.h"
#include "layout.h"

enum { TCP_FIN = 0x01, TCP_SYN = 0x02, TCP_RST = 0x04, TCP_ACK = 0x10, TCP_URG = 0x20 };
enum { FLAGS_BYTE = 13 };
enum { ECN_MASK = 3, ECN_ECT_0 = 2, ECN_CE = 3 };

struct segment {
  struct tuple tuple;
  // From the IP header on.
  __u32 length;
  // TCP only. A FIN counts towards the end.
  __u32 sequence;
  __u32 sequence_end;
  __u32 acknowledged;
  __u16 window;
  __u16 checksum;
  // IPv4's ID, or half of IPv6's flow label.
  __u16 id;
  // The length of the IP and transport headers.
  __u8 headers;
  // Without PSH and ECN's flags. UDP counts as a plain ACK.
  __u8 flags;
  __u8 hops_left;
  __u8 tos;
  bool ipv6;
  // Its device has no Ethernet header.
  bool is_raw;
  // It came from `read_unusual`, and must cross the stack.
  bool is_unusual;
};

INLINE bool is_tcp(const struct segment *segment) {
  return segment->tuple.protocol == PROTOCOL_TCP;
}

INLINE __u32 ip_header_size(const struct segment *segment) {
  return segment->ipv6 ? sizeof(struct ipv6hdr) : sizeof(struct iphdr);
}

INLINE bool read_transport(struct frame frame, void *l4, __u32 ip_header, struct segment *segment) {
  const struct udphdr *udp = l4;
  if (l4 + sizeof(*udp) > frame.end)
    return false;
  segment->tuple.source_port = udp->source;
  segment->tuple.destination_port = udp->dest;
  segment->tuple.side = SIDE_INGRESS;
  segment->tuple.pad = 0;
  if (segment->tuple.protocol == PROTOCOL_UDP) {
    segment->headers = ip_header + sizeof(*udp);
    segment->flags = TCP_ACK;
    segment->checksum = udp->check;
    segment->sequence = segment->sequence_end = 0;
    return bpf_ntohs(udp->len) == segment->length - ip_header;
  }

  const struct tcphdr *tcp = l4;
  if (!is_tcp(segment) || l4 + sizeof(*tcp) > frame.end)
    return false;
  segment->headers = ip_header + tcp->doff * 4;
  segment->flags = ((__u8 *)l4)[FLAGS_BYTE] & (TCP_FIN | TCP_SYN | TCP_RST | TCP_ACK | TCP_URG);
  segment->checksum = tcp->check;
  segment->sequence = bpf_ntohl(tcp->seq);
  segment->acknowledged = bpf_ntohl(tcp->ack_seq);
  segment->window = bpf_ntohs(tcp->window);
  segment->sequence_end =
      segment->sequence + segment->length - segment->headers + (segment->flags & TCP_FIN);
  return true;
}

// `l3` must be a constant. `type` is the EtherType.
INLINE bool read_segment(struct frame frame, __u32 l3, __be16 type, struct segment *segment) {
  segment->is_raw = !l3;
  if (type == bpf_htons(ETH_P_IP)) {
    enum { VERSION_4_NO_OPTIONS = 0x45 };
    struct iphdr *ip = frame.start + l3;
    if ((void *)(ip + 1) > frame.end || *(__u8 *)ip != VERSION_4_NO_OPTIONS ||
        (ip->frag_off & bpf_htons(IPV4_MORE_FRAGMENTS | IPV4_FRAGMENT_OFFSET)))
      return false;
    segment->tuple.source = from_ipv4(ip->saddr);
    segment->tuple.destination = from_ipv4(ip->daddr);
    segment->tuple.protocol = ip->protocol;
    segment->length = bpf_ntohs(ip->tot_len);
    segment->hops_left = ip->ttl;
    segment->tos = ip->tos;
    segment->id = ip->id;
    segment->ipv6 = false;
    return read_transport(frame, ip + 1, sizeof(*ip), segment);
  }

  struct ipv6hdr *ip = frame.start + l3;
  if (type != bpf_htons(ETH_P_IPV6) || (void *)(ip + 1) > frame.end || ip->version != 6)
    return false;
  segment->tuple.source = *(struct address *)&ip->saddr;
  segment->tuple.destination = *(struct address *)&ip->daddr;
  segment->tuple.protocol = ip->nexthdr;
  segment->length = bpf_ntohs(ip->payload_len) + sizeof(*ip);
  segment->hops_left = ip->hop_limit;
  segment->tos = bpf_ntohs(*(__be16 *)ip) >> 4;
  segment->id = ((__u16 *)ip)[1];
  segment->ipv6 = true;
  // An IPv4-mapped source would match an IPv4 flow's key.
  return !is_ipv4(&segment->tuple.source) && read_transport(frame, ip + 1, sizeof(*ip), segment);
}

// The same for an skb, where `l3` is zero or ETH_HLEN, and need not be a constant.
SUBPROGRAM int read_skb_segment(struct __sk_buff *skb, __u32 l3, struct segment *segment) {
  return segment && (l3 ? read_segment(FRAME_OF(skb), ETH_HLEN, skb->protocol, segment)
                        : read_segment(FRAME_OF(skb), 0, skb->protocol, segment));
}

// Pulls in exactly the headers: taking any payload from a list of merged packets would corrupt it.
SUBPROGRAM int pull_segment(struct __sk_buff *skb, __u32 l3, bool ipv6) {
  __u8 protocol = 0;
  bpf_skb_load_bytes(skb,
                     l3 + (ipv6 ? __builtin_offsetof(struct ipv6hdr, nexthdr)
                                : __builtin_offsetof(struct iphdr, protocol)),
                     &protocol, sizeof(protocol));
  __u32 wanted = l3 + (ipv6 ? sizeof(struct ipv6hdr) : sizeof(struct iphdr)) +
                 (protocol == PROTOCOL_TCP ? sizeof(struct tcphdr) : sizeof(struct udphdr));
  return (int)bpf_skb_pull_data(skb, wanted);
}

// Some drivers, such as gVNIC's, leave the headers in pages. `l3` must be a constant.
INLINE void make_linear(struct __sk_buff *skb, __u32 l3, __be16 type) {
  struct frame frame = FRAME_OF(skb);
  __u32 linear = frame.end - frame.start;
  bool ipv6 = type == bpf_htons(ETH_P_IPV6);
  if (linear < skb->len && (ipv6 || type == bpf_htons(ETH_P_IP)) &&
      linear < l3 + (ipv6 ? sizeof(struct ipv6hdr) : sizeof(struct iphdr)) + sizeof(struct tcphdr))
    pull_segment(skb, l3, ipv6);
}

// Reads a TCP or UDP packet that `read_segment` refuses: BIG TCP, IP options, extension headers, a
// first fragment. It is never replayed, but its flow's state must still follow it.
SUBPROGRAM int read_unusual(struct __sk_buff *skb, __u32 l3, struct segment *segment) {
  struct packet packet = {.l3 = l3 ? ETH_HLEN : 0, .ipv6 = skb->protocol == bpf_htons(ETH_P_IPV6)};
  if (!segment || !(packet.ipv6 || skb->protocol == bpf_htons(ETH_P_IP)) ||
      parse_linear(skb, &packet) != PACKET_TRANSPORT)
    return false;
  segment->tuple = packet.tuple;
  segment->tuple.side = SIDE_INGRESS;
  segment->sequence = packet.sequence;
  segment->sequence_end = packet.sequence_end;
  segment->acknowledged = packet.acknowledged;
  segment->flags = is_tcp(segment) ? packet.signals : TCP_ACK;
  segment->is_unusual = true;
  return true;
}

// The length of the packet, or of each of the segments that it will be cut into.
INLINE __u32 segment_length(const struct __sk_buff *skb, const struct segment *segment) {
  return skb->gso_size ? segment->headers + skb->gso_size : segment->length;
}

// `available` is what the frame holds from the IP header on. A BIG TCP packet has no length.
INLINE bool is_complete(const struct segment *segment, __u32 available) {
  return segment->length >= segment->headers && segment->length <= available;
}

// `l2` must be a constant.
INLINE bool read_link_addresses(struct frame frame, __u32 l2, __u32 addresses[3]) {
  const word32 *words = frame.start + l2;
  if (frame.start + l2 + ETH_HLEN > frame.end)
    return false;
  for (int i = 0; i < 3; i++)
    addresses[i] = words[i];
  return true;
}

INLINE bool read_arrival(struct frame frame, __u32 l2, const struct segment *segment, __u32 ifindex,
                         __u32 mark, struct fast_arrival *arrival) {
  *arrival = (struct fast_arrival){.ifindex = ifindex,
                                   .mark = mark,
                                   .hops_left = segment->hops_left,
                                   .dscp = segment->tos & ~ECN_MASK};
  return segment->is_raw || read_link_addresses(frame, l2, arrival->link_addresses);
}
