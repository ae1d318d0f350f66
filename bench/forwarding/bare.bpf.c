// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// Programs that do no work, to show what the kernel charges around any program.
#include <linux/bpf.h>

#include <bpf/bpf_helpers.h>

SEC("tc") int bounce_skb(struct __sk_buff *skb) { return (int)bpf_redirect(skb->ifindex, 0); }

SEC("xdp") int bounce_frame(void) { return XDP_TX; }

// Discards frames that come from XDP, before the kernel spends anything on making skbs of them.
SEC("xdp") int discard(void) { return XDP_DROP; }

char LICENSE[] SEC("license") = "Dual BSD/GPL";
