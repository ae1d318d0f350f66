// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// The same datapath in different instructions: it reads the other monotonic clock.
#include <linux/bpf.h>

#include <bpf/bpf_helpers.h>

#define bpf_ktime_get_coarse_ns bpf_ktime_get_ns

#include "../../../bpf/holdfast.bpf.c"
