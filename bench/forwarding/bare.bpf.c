// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// Discards frames that come from XDP, before the kernel spends anything on making skbs of them.
#include <linux/bpf.h>

#include <bpf/bpf_helpers.h>

SEC("xdp") int discard(void) { return XDP_DROP; }

char LICENSE[] SEC("license") = "Dual BSD/GPL";
