// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
#include "maps.h"

char LICENSE[] SEC("license") = "Dual BSD/GPL";

SEC("tc") int tc_ingress(struct __sk_buff *skb) { return skb ? -1 : -1; }
