#!/bin/sh
# Usage: build-images.sh DIRECTORY
# Builds deploy/Dockerfile as it stands, and images for the test's other pods, into DIRECTORY.
# It pulls no image: the base is made of Debian's packages and conda-forge's Node 24.
set -eu
cd "$(dirname "$0")/../../.."
out=$1
mkdir -p "$out"

buildah() {
  command buildah --root "$out/storage" --runroot "$out/run" "$@"
}

make_base() {
  root=$out/base
  rm -rf "$root"
  mmdebstrap --quiet --variant=essential --include=apt --dpkgopt=force-unsafe-io \
    --dpkgopt='path-exclude=/usr/share/locale/*' --dpkgopt='path-exclude=/usr/share/doc/*' \
    --aptopt='Acquire::Languages "none"' \
    --aptopt='Acquire::Check-Valid-Until "false"' --aptopt='Acquire::Check-Date "false"' \
    bookworm "$root"
  # As in Docker's own Debian images.
  echo 'DPkg::Post-Invoke { "rm -f /var/cache/apt/archives/*.deb /var/cache/apt/*.bin"; };' \
    >"$root/etc/apt/apt.conf.d/clean"
  rm -rf "$root/usr/local"
  micromamba create --yes --quiet --always-copy --prefix "$root/usr/local" \
    --override-channels --channel conda-forge nodejs=24 >/dev/null
  rm -rf "$root/usr/local/conda-meta" "$root"/usr/local/lib/lib*san.so* "$root"/usr/local/lib/*.a
  # npm in there must reach the registry that npm out here does.
  cp /etc/ssl/certs/ca-certificates.crt "$root/etc/npm-ca.crt"
  printf 'registry=%s\ncafile=/etc/npm-ca.crt\n' "$(npm config get registry)" >"$root/root/.npmrc"

  container=$(buildah from scratch)
  buildah add --quiet "$container" "$root" /
  buildah config --env PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin "$container"
  buildah commit --quiet --rm "$container" localhost/node24
  rm -rf "$root"
}

# Usage: export_image NAME FILE
export_image() {
  rm -f "$out/$2"
  buildah push --quiet "$1" "docker-archive:$out/$2:docker.io/library/$1"
}

buildah inspect --type image localhost/node24 >/dev/null 2>&1 || make_base

image=holdfast:$(node --print 'require("./package.json").version')
buildah build --isolation chroot --pull-never --build-arg BASE=localhost/node24 \
  --file deploy/Dockerfile --tag "$image" .
export_image "$image" holdfast.tar

container=$(buildah from --pull-never "$image")
buildah add --quiet "$container" "$(command -v kube-proxy)" /usr/local/bin/kube-proxy
# The shipped image has a link here, where kube-proxy's pod mounts its ConfigMap.
rm "$(buildah mount "$container")/var/lib/kube-proxy"
buildah commit --quiet --rm "$container" kube-proxy:local
export_image kube-proxy:local kube-proxy.tar

container=$(buildah from scratch)
buildah add --quiet "$container" "$(command -v busybox)" /busybox
buildah config --entrypoint '["/busybox", "sleep", "86400"]' "$container"
buildah commit --quiet --rm "$container" busybox:local
export_image busybox:local busybox.tar

# The images of earlier runs.
buildah rmi --prune >/dev/null
