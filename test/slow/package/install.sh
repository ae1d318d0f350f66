#!/bin/sh
# Usage: install.sh DIRECTORY
# Installs Holdfast as a user would, from a git URL and from a tarball. Nothing installed can lean
# on the checkout. The git repository is made of the working tree, so that edits count.
set -eu
cd "$(dirname "$0")/../../.."
out=$1
mkdir -p "$out/source"
export npm_config_prefer_offline=true npm_config_audit=false npm_config_fund=false
unset npm_config_prefix npm_config_global_prefix npm_config_local_prefix
# `npm run` puts the checkout's tools on PATH.
PATH=$(echo "$PATH" | tr : '\n' | grep -v node_modules/.bin | paste -sd:)

git ls-files -z --cached --others --exclude-standard |
  tar --create --null --files-from=- --ignore-failed-read | tar --extract --directory "$out/source"
git -C "$out/source" init --quiet
git -C "$out/source" add .
git -C "$out/source" -c user.name=test -c user.email=test@example.com commit --quiet --message test

(cd "$out" && npm install --global --prefix "$out/git" "git+file://$out/source") &
git_install=$!
npm pack --pack-destination "$out"
npm install --global --prefix "$out/tarball" "$out"/holdfast-*.tgz
wait $git_install
rm -rf "$out/source"
