#!/bin/sh
# npm runs this to compile the TypeScript: in a checkout, before packing, and in a git clone.
set -eu

# To build a git URL, npm runs "npm install" in a temporary clone, and passes --global on to it
# (https://github.com/npm/cli/issues/8440). That installs no dependency in the clone. It also moves
# the half-made package aside, and puts a link to the clone in its place. Both are put right here.
if [ "${npm_config_global:-}" = true ] && [ -n "${_PACOTE_NO_PREPARE_:-}" ]; then
  modules=$npm_config_global_prefix/lib/node_modules
  if [ "$(readlink -f "$modules/holdfast")" = "$(pwd -P)" ]; then
    rm "$modules/holdfast"
    for moved in "$modules"/.holdfast-*; do
      [ ! -d "$moved" ] || mv -T "$moved" "$modules/holdfast"
    done
    # npm was unpacking dependencies there meanwhile, and may have lost files. See install.sh.
    mkdir -p "$modules/holdfast/node_modules"
    touch "$modules/holdfast/node_modules/.incomplete"
  fi
  npm ci --global=false --include=dev --ignore-scripts --no-audit --no-fund
fi

if [ ! -e node_modules/.bin/tsc ]; then
  echo 'Holdfast cannot be compiled without its development dependencies: run "npm ci --include=dev".' >&2
  exit 1
fi
exec npm run --global=false build:js
