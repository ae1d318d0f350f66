#!/bin/sh
# Usage: sandbox.sh CGROUP COMMAND...
# Runs COMMAND in CGROUP and in new namespaces, which die with this script's parent.
set -eu

echo $$ >"$1/cgroup.procs"
shift

# The inner shell is process 1: it reaps orphans, and its exit kills whatever is left.
# shellcheck disable=SC2016
exec setpriv --pdeathsig KILL \
  unshare --net --mount --pid --cgroup --uts --fork --kill-child --mount-proc \
  sh -euc '
    mount -t tmpfs tmpfs /run
    umount --lazy /sys
    mount -t sysfs sysfs /sys
    mount -t cgroup2 cgroup2 /sys/fs/cgroup
    mount -t bpf bpf /sys/fs/bpf
    ip link set lo up
    "$@"
    exit
  ' sandbox "$@"
