#!/bin/sh
# Usage: unpack-promtool.sh DIRECTORY
# Unpacks promtool from Debian's package. Installing that would start a Prometheus server.
set -eu
PATH="$PATH:$1" command -v promtool >/dev/null && exit
if ! command -v apt-get >/dev/null; then
  echo 'The tests need promtool on PATH: https://prometheus.io/download/' >&2
  exit 1
fi

work=$(mktemp -d)
trap 'rm -r "$work"' EXIT
apt-get -qq -o DPkg::Lock::Timeout=300 update
# Debian 13 split it from the server.
if apt-cache show promtool 2>/dev/null | grep -q .; then package=promtool; else package=prometheus; fi
(cd "$work" && apt-get -qq -o APT::Sandbox::User=root download $package && dpkg-deb --extract ./*.deb .)
install -D "$work/usr/bin/promtool" "$1/promtool"
