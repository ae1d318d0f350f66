// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// The ingress hook of the loopback device. It acts only on what `send_to_node` has sent there.
#pragma once

#include "../packet/send.h"

SEC("tc") int tc_loopback(struct __sk_buff *skb) {
  if (skb->tc_index != FOR_THE_NODE)
    return TC_NEXT;
  skb->tc_index = FINISHED;
  return (int)bpf_redirect_neigh(LOOPBACK_IFINDEX, NULL, 0, 0);
}
