#!/bin/sh
# Usage: setup.sh [demo|test|full|bench] [arm64]
# Installs whatever is missing for that use, then builds. Each use includes those before it.
# `arm64` adds the cross compiler and the emulator that only the arm64 guest needs.
set -eu
cd "$(dirname "$0")/.."

BUILD_PACKAGES='clang-19 cmake g++ libbpf-dev llvm-19 make'
DEMO_PACKAGES='bpftool conntrack ethtool iproute2 nftables procps util-linux'
TEST_PACKAGES='ca-certificates clang-format-19 clang-tidy-19 containernetworking-plugins curl
  etcd-server ipset iptables kmod openssl socat'
FULL_PACKAGES='buildah busybox-static dbus-daemon ebtables gir1.2-glib-2.0 git ipvsadm
  libnl-genl-3-200 libsnmp40 libssh-gcrypt-4 mmdebstrap python3-dbus python3-gi qemu-system-x86
  systemd wireguard-tools xz-utils'
BENCH_PACKAGES='redis-tools'
# Debian's containerd would displace Docker's.
command -v containerd >/dev/null || FULL_PACKAGES="$FULL_PACKAGES containerd runc"

# Each program that the tests run, and the conda-forge package that has it.
TOOLS='kube-apiserver:kubernetes-server=1.34.3 kube-proxy:kubernetes-node=1.34.3
  kubeadm:kubernetes-server=1.34.3 kubectl:kubernetes-client=1.34.3 coredns:coredns grpcurl:grpcurl
  helm:kubernetes-helm kubelet:kubernetes-node=1.34.3 kube-scheduler:kubernetes-server=1.34.3
  kube-controller-manager:kubernetes-server=1.34.3'
TOOLS_PREFIX="$PWD/.cache/tools"

fail() {
  printf '%s\n' "$@" >&2
  exit 1
}

install_debian_packages() {
  if ! command -v dpkg-query >/dev/null; then
    echo "This is not Debian, so make sure that you have the equivalents of: $*"
    return
  fi
  missing=''
  for package; do
    status=$(dpkg-query --show --showformat='${db:Status-Status}' "$package" 2>/dev/null) || true
    [ "$status" = installed ] || missing="$missing $package"
  done
  [ -n "$missing" ] || return 0
  [ "$(id -u)" = 0 ] || fail "Run this as root, or first: apt-get install$missing"
  echo "Installing$missing"
  apt-get -qq -o DPkg::Lock::Timeout=300 update
  DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300 \
    install --no-install-recommends $missing >/dev/null
}

install_tools() {
  missing=''
  packages=''
  for tool in $TOOLS; do
    PATH="$PATH:$TOOLS_PREFIX/bin" command -v "${tool%%:*}" >/dev/null && continue
    missing="$missing ${tool%%:*}"
    packages="$packages ${tool#*:}"
  done
  [ -n "$missing" ] || return 0
  if ! command -v micromamba >/dev/null; then
    sh scripts/download-tools.sh "$TOOLS_PREFIX/bin" $missing
    return
  fi
  echo "Installing$missing into $TOOLS_PREFIX"
  if [ -d "$TOOLS_PREFIX/conda-meta" ]; then verb=install; else verb=create; fi
  micromamba "$verb" --yes --quiet --prefix "$TOOLS_PREFIX" \
    --override-channels --channel conda-forge $packages
}

# The lab's bridged networks need it, as Kubernetes does, and the kernel never loads it by itself.
load_br_netfilter() {
  [ ! -d /proc/sys/net/bridge ] || return 0
  echo "Loading br_netfilter, so this machine's firewall will also see what crosses its bridges"
  PATH="$PATH:/usr/sbin:/sbin" modprobe br_netfilter ||
    fail 'The tests need br_netfilter. As root, and outside any container: modprobe br_netfilter'
}

install_node_modules() {
  stamp=node_modules/.installed-lock.json
  cmp -s package-lock.json "$stamp" && return
  # The build comes next, and no dependency needs an install script.
  npm ci --include=dev --ignore-scripts --no-audit --no-fund --loglevel=error
  cp package-lock.json "$stamp"
}

use=${1:-test}
case $use in
  demo) install_debian_packages $BUILD_PACKAGES $DEMO_PACKAGES ;;
  test) install_debian_packages $BUILD_PACKAGES $DEMO_PACKAGES $TEST_PACKAGES ;;
  full) install_debian_packages $BUILD_PACKAGES $DEMO_PACKAGES $TEST_PACKAGES $FULL_PACKAGES ;;
  bench) install_debian_packages $BUILD_PACKAGES $DEMO_PACKAGES $TEST_PACKAGES $BENCH_PACKAGES ;;
  *) fail "Usage: $0 [demo|test|full|bench]" ;;
esac
[ "${2:-}" != arm64 ] || install_debian_packages g++-aarch64-linux-gnu qemu-system-arm
[ "$use" = demo ] || load_br_netfilter
[ "$use" = demo ] || install_tools
# Debian 13 split promtool from the server.
[ "$use" = demo ] || sh scripts/unpack-program.sh "$TOOLS_PREFIX/bin" /usr/bin/promtool promtool prometheus
[ "$use" != bench ] || sh scripts/unpack-program.sh "$TOOLS_PREFIX/bin" /usr/sbin/nginx nginx
[ "$use" != full ] || sh test/lab/firewalls/unpack.sh "$PWD/.cache/firewalls"
[ "$use" != full ] || sh test/lab/announcers/unpack.sh "$PWD/.cache/announcers"
install_node_modules
npm run --silent build
