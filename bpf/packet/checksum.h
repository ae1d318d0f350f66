// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// The Internet checksum. Sums are in ones' complement, where byte order does not matter.
#pragma once

#include "parse.h"

INLINE __u16 fold(__u64 sum) {
  __u32 word = (sum + __builtin_rotateright64(sum, 32)) >> 32;
  return (word + __builtin_rotateright32(word, 16)) >> 16;
}

INLINE __u16 negate(__u16 sum) { return ~sum; }

// Ones' complement has two zeros.
INLINE __u16 or_plain_zero(__u16 sum) { return sum == 0xffff ? 0 : sum; }

INLINE __u64 sum_words(const void *start, __u32 size) {
  const word32 *words = start;
  __u64 sum = 0;
#pragma unroll
  for (__u32 i = 0; i < size / sizeof(*words); i++)
    sum += words[i];
  return sum;
}

// The prefix of an IPv4-mapped address sums to zero, so this holds for both families.
INLINE __u16 sum_addresses(const struct tuple *tuple) {
  return fold(sum_words(&tuple->source, sizeof(struct address)) +
              sum_words(&tuple->destination, sizeof(struct address)));
}

// What a translation adds to a sum over the addresses, and to one over the ports.
struct change {
  __u16 addresses;
  __u16 ports;
};

INLINE struct change change_between(const struct tuple *from, const struct tuple *to) {
  return (struct change){
      .addresses = fold((__u64)sum_addresses(to) + negate(sum_addresses(from))),
      .ports = fold((__u64)to->source_port + to->destination_port + negate(from->source_port) +
                    negate(from->destination_port)),
  };
}

INLINE __sum16 amended(__sum16 checksum, __u32 change) {
  return negate(fold((__u64)negate(checksum) + change));
}

INLINE __u16 sum_pseudo_header(const struct tuple *tuple, __u8 protocol, __u32 length) {
  return fold((__u64)sum_addresses(tuple) + bpf_htons(protocol) + bpf_htonl(length));
}

// A packet from a virtual device may hold only its pseudo-header's sum, for a later device to
// finish. No program can ask whether it does; this guess is wrong for one packet in 65,536.
INLINE bool checksum_looks_unfinished(const struct packet *packet) {
  return packet->checksum ==
         sum_pseudo_header(&packet->tuple, packet->tuple.protocol, transport_length(packet));
}

INLINE __u32 checksum_offset(const struct packet *packet) {
  return packet->l4 + (packet->tuple.protocol == PROTOCOL_TCP
                           ? __builtin_offsetof(struct tcphdr, check)
                           : __builtin_offsetof(struct udphdr, check));
}

// The stack checks this only after the hook has run.
SUBPROGRAM int ip_header_is_intact(struct __sk_buff *skb, const struct packet *packet) {
  if (!packet || packet->ipv6)
    return true;
  __u32 header[15] = {};
  __u64 size = packet->l4 - packet->l3;
  if (!IS_BETWEEN(size, sizeof(struct iphdr), sizeof(header)) ||
      bpf_skb_load_bytes(skb, packet->l3, header, size))
    return false;
  return fold(sum_words(header, sizeof(header))) == 0xffff;
}
