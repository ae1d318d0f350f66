#!/busybox sh
# shellcheck shell=sh
# The guest's first process. Its root is the machine's, read-only, under a layer in memory.
set -eu
/busybox mkdir -p /bin /machine /layer /root
/busybox --install -s /bin
for module in $(cat /modules/order); do insmod "/modules/$module"; done

options=trans=virtio,version=9p2000.L,msize=512000
mount -t 9p -o "$options,ro,cache=loose" machine /machine
mount -t tmpfs tmpfs /layer
mkdir /layer/upper /layer/work
mount -t overlay -o lowerdir=/machine,upperdir=/layer/upper,workdir=/layer/work overlay /root

cd /root
mount -t proc proc proc
mount -t sysfs sysfs sys
mount -t cgroup2 cgroup2 sys/fs/cgroup
mount -t bpf bpf sys/fs/bpf
mount -t devtmpfs devtmpfs dev
mount -t tmpfs tmpfs run
mkdir run/shared
mount -t 9p -o "$options" shared run/shared
exec switch_root /root /bin/sh /run/shared/main.sh
