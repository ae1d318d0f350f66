// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// The whole datapath is one object, so that its programs are loaded and replaced together.
#include "hooks/cgroup.h"
#include "hooks/loopback.h"
#include "hooks/maintenance.h"
#include "hooks/tc.h"
#include "hooks/xdp.h"

char LICENSE[] SEC("license") = "Dual BSD/GPL";
