#!/bin/sh
# Usage: download-tools.sh DIRECTORY PROGRAM...
# Downloads the tests' programs from their makers' releases, for a machine without micromamba.
set -eu
out=$1
shift

KUBERNETES=1.34.3
HELM=4.2.0
COREDNS=1.8.4
GRPCURL=1.9.3

case $(uname -m) in
  x86_64) arch=amd64 grpcurl_arch=x86_64 ;;
  aarch64) arch=arm64 grpcurl_arch=arm64 ;;
  *) echo "No downloads are known for $(uname -m). Put these on PATH: $*" >&2 && exit 1 ;;
esac

mkdir -p "$out"
work=$(mktemp -d "$out/.download.XXXXXX")
trap 'rm -r "$work"' EXIT

# Usage: fetch PROGRAM URL CHECKSUMS-URL [PATH-IN-ARCHIVE]
fetch() {
  echo "Downloading $2"
  if ! curl --fail --silent --show-error --location --retry 3 --output "$work/file" "$2" ||
    ! curl --fail --silent --show-error --location --retry 3 --output "$work/sums" "$3"; then
    echo "Cannot download $1. Put it on PATH, or install micromamba to get it from conda-forge." >&2
    exit 1
  fi
  if ! grep -q "^$(sha256sum <"$work/file" | cut -d' ' -f1)" "$work/sums"; then
    echo "The checksum of $2 is not in $3" >&2
    exit 1
  fi
  if [ $# = 4 ]; then tar -xzOf "$work/file" "$4"; else cat "$work/file"; fi >"$work/program"
  chmod +x "$work/program"
  mv "$work/program" "$out/$1"
}

for program; do
  case $program in
    kube*)
      url=https://dl.k8s.io/release/v$KUBERNETES/bin/linux/$arch/$program
      fetch "$program" "$url" "$url.sha256"
      ;;
    helm)
      url=https://get.helm.sh/helm-v$HELM-linux-$arch.tar.gz
      fetch helm "$url" "$url.sha256sum" "linux-$arch/helm"
      ;;
    coredns)
      url=https://github.com/coredns/coredns/releases/download/v$COREDNS/coredns_${COREDNS}_linux_$arch.tgz
      fetch coredns "$url" "$url.sha256" coredns
      ;;
    grpcurl)
      url=https://github.com/fullstorydev/grpcurl/releases/download/v$GRPCURL/grpcurl_$GRPCURL
      fetch grpcurl "${url}_linux_$grpcurl_arch.tar.gz" "${url}_checksums.txt" grpcurl
      ;;
    *) echo "No download is known for $program" >&2 && exit 1 ;;
  esac
done
