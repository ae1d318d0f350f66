#!/bin/sh
# Usage: unpack.sh DIRECTORY
# Puts Debian's firewalld and ufw in DIRECTORY. Installed, they would become the machine's firewall.
set -eu
[ ! -d "$1" ] || exit 0
draft=$1.draft
rm -rf "$draft"
mkdir -p "$draft"
cd "$draft"

download() {
  apt-get -qq -o APT::Sandbox::User=root download firewalld python3-firewall python3-nftables ufw
}

# The package lists may be missing, or name a version that has been withdrawn.
download || { apt-get -qq update && download; }
for package in ./*.deb; do dpkg --extract "$package" .; done
rm ./*.deb

# What the packages' install scripts would do.
cp -R lib usr && rm -r lib
cp usr/share/ufw/iptables/*.rules usr/share/ufw/ufw.conf etc/ufw
/usr/bin/python3 -m compileall -q usr/lib/python3
mv "$draft" "$1"
