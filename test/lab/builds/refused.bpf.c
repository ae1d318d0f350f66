// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// The datapath, and one more program that reads a packet without checking its length.
#include "../../../bpf/holdfast.bpf.c"

SEC("tc") int reckless(struct __sk_buff *skb) { return *(volatile __u8 *)(long)skb->data; }
