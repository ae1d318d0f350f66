// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// Reads a packet's headers into a `struct packet`. The caller sets `l3`, `ipv6` and `length`.
#pragma once

#include "headers.h"
#include "packet.h"

enum { MAX_IPV6_EXTENSIONS = 8 };

INLINE bool has_ports(__u8 protocol) {
  return protocol == PROTOCOL_TCP || protocol == PROTOCOL_UDP || protocol == PROTOCOL_SCTP;
}

// Takes the length that the IP header states. Zero stands for a GSO packet of over 64 KiB.
INLINE bool accept_length(struct packet *packet, __u32 stated) {
  enum { LARGEST_STATED = 0xffff };
  if (!packet->quoted && stated > packet->length)
    return false;
  if (stated || packet->length <= LARGEST_STATED)
    packet->length = stated;
  return true;
}

INLINE enum packet_kind parse_ipv4(struct frame frame, struct packet *packet) {
  const struct iphdr *ip = HEADER_AT(frame, packet->l3, struct iphdr);
  if (!ip)
    return PACKET_CUT_SHORT;
  if (ip->version != 4 || ip->ihl < 5 || !accept_length(packet, bpf_ntohs(ip->tot_len)))
    return PACKET_OTHER;

  __u16 fragmentation = bpf_ntohs(ip->frag_off);
  packet->tuple.source = from_ipv4(ip->saddr);
  packet->tuple.destination = from_ipv4(ip->daddr);
  packet->tuple.protocol = ip->protocol;
  packet->l4 = packet->l3 + ip->ihl * 4;
  packet->may_fragment = !(fragmentation & IPV4_DONT_FRAGMENT);
  if (fragmentation & (IPV4_MORE_FRAGMENTS | IPV4_FRAGMENT_OFFSET)) {
    packet->fragment = true;
    packet->fragment_id = ip->protocol << 16 | ip->id;
    packet->fragment_id_offset = packet->l3 + __builtin_offsetof(struct iphdr, id);
    if (fragmentation & IPV4_FRAGMENT_OFFSET)
      return has_ports(ip->protocol) ? PACKET_LATER_FRAGMENT : PACKET_OTHER;
  }
  return PACKET_TRANSPORT;
}

INLINE enum packet_kind parse_ipv6(struct frame frame, struct packet *packet) {
  const struct ipv6hdr *ip = HEADER_AT(frame, packet->l3, struct ipv6hdr);
  if (!ip)
    return PACKET_CUT_SHORT;
  __u32 payload = bpf_ntohs(ip->payload_len);
  if (ip->version != 6 || !accept_length(packet, payload ? payload + sizeof(*ip) : 0))
    return PACKET_OTHER;

  __builtin_memcpy(&packet->tuple.source, &ip->saddr, sizeof(struct address));
  __builtin_memcpy(&packet->tuple.destination, &ip->daddr, sizeof(struct address));
  // An IPv4-mapped address is invalid on the wire, and would be taken for IPv4 from here on.
  if (is_ipv4(&packet->tuple.source) || is_ipv4(&packet->tuple.destination))
    return PACKET_OTHER;
  packet->tuple.protocol = ip->nexthdr;
  packet->l4 = packet->l3 + sizeof(*ip);

  for (int i = 0; i < MAX_IPV6_EXTENSIONS; i++) {
    __u8 type = packet->tuple.protocol;
    if (type != IPPROTO_HOPOPTS && type != IPPROTO_DSTOPTS && type != IPPROTO_ROUTING &&
        type != IPPROTO_FRAGMENT)
      break;
    const struct ipv6_extension *extension = HEADER_AT(frame, packet->l4, struct ipv6_extension);
    if (!extension)
      return PACKET_CUT_SHORT;
    // With segments left, the destination is only a waypoint.
    if (type == IPPROTO_ROUTING && extension->segments_left)
      return PACKET_OTHER;
    packet->tuple.protocol = extension->next;
    packet->l4 += type == IPPROTO_FRAGMENT ? 8 : (extension->length + 1) * 8;
    if (type != IPPROTO_FRAGMENT)
      continue;
    packet->fragment = true;
    packet->fragment_id = extension->fragment_id;
    packet->fragment_id_offset = packet->l4 - sizeof(extension->fragment_id);
    if (bpf_ntohs(extension->fragment_offset) & IPV6_FRAGMENT_OFFSET)
      return has_ports(extension->next) || extension->next == IPPROTO_DSTOPTS
                 ? PACKET_LATER_FRAGMENT
                 : PACKET_OTHER;
  }
  return PACKET_TRANSPORT;
}

INLINE __u32 transport_length(const struct packet *packet) {
  return packet->l3 + packet->length - packet->l4;
}

INLINE enum packet_kind parse_tcp(struct frame frame, struct packet *packet) {
  const struct tcphdr *tcp = HEADER_AT(frame, packet->l4, struct tcphdr);
  if (!tcp)
    return PACKET_CUT_SHORT;
  if (tcp->doff < 5)
    return PACKET_OTHER;
  packet->payload = packet->l4 + tcp->doff * 4;
  packet->checksum = tcp->check;
  packet->signals = bpf_ntohl(tcp_flag_word(tcp)) >> 16 & SIGNAL_ALL;
  packet->sequence = bpf_ntohl(tcp->seq);
  packet->sequence_end =
      packet->sequence + transport_length(packet) - tcp->doff * 4 + tcp->syn + tcp->fin;
  packet->acknowledged = bpf_ntohl(tcp->ack_seq);
  packet->window = bpf_ntohs(tcp->window);
  packet->failure = tcp->rst ? FAILURE_REFUSED : FAILURE_NONE;
  return PACKET_TRANSPORT;
}

INLINE enum packet_kind parse_udp(struct frame frame, struct packet *packet) {
  const struct udphdr *udp = HEADER_AT(frame, packet->l4, struct udphdr);
  if (!udp)
    return PACKET_CUT_SHORT;
  __u32 stated = bpf_ntohs(udp->len);
  if (stated < sizeof(*udp) || (stated > transport_length(packet) && !packet->fragment))
    return PACKET_OTHER;
  packet->payload = packet->l4 + sizeof(*udp);
  packet->checksum = udp->check;
  return PACKET_TRANSPORT;
}

INLINE enum packet_kind parse_sctp(struct frame frame, struct packet *packet) {
  const struct sctp_header *sctp = HEADER_AT(frame, packet->l4, struct sctp_header);
  if (!sctp)
    return PACKET_CUT_SHORT;
  packet->payload = packet->l4 + sizeof(*sctp);
  packet->sequence = sctp->verification_tag;
  switch (sctp->first_chunk_type) {
  case SCTP_INIT:
    packet->signals = SIGNAL_SYN;
    return sctp->verification_tag ? PACKET_OTHER : PACKET_TRANSPORT;
  case SCTP_INIT_ACK:
    packet->signals = SIGNAL_SYN | SIGNAL_ACK;
    break;
  case SCTP_ABORT:
  case SCTP_SHUTDOWN_COMPLETE:
    packet->signals = SIGNAL_RST;
    break;
  default:
    packet->signals = SIGNAL_ACK;
  }
  return PACKET_TRANSPORT;
}

// "Administratively prohibited" is not the backend's failure, and always reaches the client.
INLINE enum failure failure_in(const struct icmp_header *icmp, bool ipv6) {
  if (icmp->type != (ipv6 ? ICMPV6_UNREACHABLE : ICMP_UNREACHABLE))
    return FAILURE_NONE;
  if (icmp->code == (ipv6 ? ICMPV6_CODE_PORT : ICMP_CODE_PORT))
    return FAILURE_REFUSED;
  bool unreachable = ipv6 ? icmp->code == ICMPV6_CODE_NO_ROUTE || icmp->code == ICMPV6_CODE_ADDRESS
                          : icmp->code <= ICMP_CODE_HOST;
  return unreachable ? FAILURE_UNREACHABLE : FAILURE_NONE;
}

INLINE enum packet_kind parse_icmp(struct frame frame, struct packet *packet) {
  const struct icmp_header *icmp = HEADER_AT(frame, packet->l4, struct icmp_header);
  if (!icmp)
    return PACKET_CUT_SHORT;
  packet->payload = packet->l4 + sizeof(*icmp);
  if (icmp->type == (packet->ipv6 ? ICMPV6_REDIRECT : ICMP_REDIRECT))
    return PACKET_ICMP_REDIRECT;
  packet->failure = failure_in(icmp, packet->ipv6);
  bool error = packet->ipv6
                   ? icmp->type >= ICMPV6_UNREACHABLE && icmp->type <= ICMPV6_PARAMETER_PROBLEM
                   : icmp->type == ICMP_UNREACHABLE || icmp->type == ICMP_TIME_EXCEEDED ||
                         icmp->type == ICMP_PARAMETER_PROBLEM;
  return error ? PACKET_ICMP_ERROR : PACKET_OTHER;
}

INLINE enum packet_kind parse_transport(struct frame frame, struct packet *packet) {
  __u8 protocol = packet->tuple.protocol;
  if (!has_ports(protocol)) {
    bool icmp = protocol == (packet->ipv6 ? IPPROTO_ICMPV6 : IPPROTO_ICMP);
    return icmp && !packet->fragment ? parse_icmp(frame, packet) : PACKET_OTHER;
  }

  const struct port_pair *ports = HEADER_AT(frame, packet->l4, struct port_pair);
  if (!ports)
    return PACKET_CUT_SHORT;
  packet->tuple.source_port = ports->source;
  packet->tuple.destination_port = ports->destination;
  if (packet->quoted)
    return PACKET_TRANSPORT;
  if (protocol == PROTOCOL_TCP)
    return parse_tcp(frame, packet);
  return protocol == PROTOCOL_UDP ? parse_udp(frame, packet) : parse_sctp(frame, packet);
}

INLINE enum packet_kind parse_packet(struct frame frame, struct packet *packet) {
  enum packet_kind kind = packet->ipv6 ? parse_ipv6(frame, packet) : parse_ipv4(frame, packet);
  if (kind != PACKET_TRANSPORT)
    return kind;
  kind = parse_transport(frame, packet);
  bool headers_fit = packet->payload <= packet->l3 + packet->length;
  return headers_fit ? kind : PACKET_OTHER;
}

SUBPROGRAM int parse_linear(struct __sk_buff *skb, struct packet *packet) {
  if (!packet)
    return PACKET_OTHER;
  packet->length = skb->len - packet->l3;
  return parse_packet(FRAME_OF(skb), packet);
}

// Returns where a TCP option of this kind, with at least one byte of value, starts; or else zero.
SUBPROGRAM int find_tcp_option(struct __sk_buff *skb, const struct packet *packet, __u8 kind) {
  enum { OPTION_END, OPTION_NOP, MOST_OPTIONS = 20, SHORTEST = 3 };
  if (!packet)
    return 0;
  if (!bytes_at(FRAME_OF(skb), packet->payload - 1, 1))
    bpf_skb_pull_data(skb, packet->payload);
  __u32 offset = packet->l4 + sizeof(struct tcphdr);
  for (int i = 0; i < MOST_OPTIONS && offset + SHORTEST <= packet->payload; i++) {
    const __u8 *option = bytes_at(FRAME_OF(skb), offset, SHORTEST);
    if (!option || option[0] == OPTION_END)
      break;
    if (option[0] == kind)
      return (int)offset;
    // Without a branch, so that the verifier has one path to follow.
    __u32 is_nop = ((option[0] ^ OPTION_NOP) - 1U) >> 31;
    barrier_var(is_nop);
    offset += is_nop + (option[1] & (is_nop - 1));
  }
  return 0;
}

INLINE void parse_window_scale(struct __sk_buff *skb, struct packet *packet) {
  enum { OPTION_WINDOW_SCALE = 3, LARGEST_SCALE = 14 };
  __u32 offset = find_tcp_option(skb, packet, OPTION_WINDOW_SCALE);
  const __u8 *scale = offset ? bytes_at(FRAME_OF(skb), offset + 2, 1) : NULL;
  if (scale) {
    packet->scales = true;
    packet->window_scale = *scale < LARGEST_SCALE ? *scale : LARGEST_SCALE;
  }
}

// Some drivers leave the headers in pages, which a program can reach only after pulling them in.
INLINE bool pull_headers(struct __sk_buff *skb) {
  __u32 wanted = skb->len < MAX_HEADER_OFFSET ? skb->len : MAX_HEADER_OFFSET;
  return bpf_skb_pull_data(skb, wanted) == 0;
}

INLINE enum packet_kind parse_skb(struct __sk_buff *skb, struct packet *packet) {
  enum packet_kind kind = parse_linear(skb, packet);
  if (kind == PACKET_CUT_SHORT && pull_headers(skb))
    kind = parse_linear(skb, packet);
  if ((packet->signals & SIGNAL_SYN) && packet->tuple.protocol == PROTOCOL_TCP)
    parse_window_scale(skb, packet);
  return kind;
}
