// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// SCTP's CRC32c covers the ports. A CRC is linear, so it can be amended without reading the
// packet: flipping bits in the first word flips the CRC by those bits times x^(8 * length).
#pragma once

#include "parse.h"

// Polynomials are bit-reversed, as in the CRC itself.
#define CRC32C_POLYNOMIAL 0x82f63b78U
#define X_TO_THE_8 (1U << (31 - 8))

SUBPROGRAM __u32 crc_multiply(__u32 a, __u32 b) {
  __u32 product = 0;
  for (int i = 0; i < 32; i++, a <<= 1) {
    // Masks, not branches: the verifier would walk all 2^64 combinations.
    __u32 take = (__s32)a >> 31, carry = (__s32)(b << 31) >> 31;
    barrier_var(take);
    barrier_var(carry);
    product ^= b & take;
    b = (b >> 1) ^ (CRC32C_POLYNOMIAL & carry);
  }
  return product;
}

INLINE __u32 crc_change(__u32 flipped, __u16 length) {
  __u32 power = X_TO_THE_8;
  for (int bit = 0; bit < 16; bit++) {
    if (length >> bit & 1)
      flipped = crc_multiply(flipped, power);
    power = crc_multiply(power, power);
  }
  return flipped;
}

INLINE __u32 little_endian(__u32 word) { return __builtin_bswap32(bpf_htonl(word)); }

SUBPROGRAM int amend_sctp_checksum(struct __sk_buff *skb, const struct packet *packet,
                                   const struct tuple *to) {
  if (!packet || !to)
    return false;
  __u32 flipped = bpf_ntohs(packet->tuple.source_port ^ to->source_port) << 16 |
                  bpf_ntohs(packet->tuple.destination_port ^ to->destination_port);
  if (!flipped)
    return true;
  __u32 change = crc_change(__builtin_bswap32(flipped), transport_length(packet));

  struct sctp_header *sctp = HEADER_AT(FRAME_OF(skb), packet->l4, struct sctp_header);
  if (!sctp)
    return false;
  // Zero means that a device further on computes it.
  if (sctp->checksum)
    sctp->checksum ^= little_endian(change);
  return true;
}
