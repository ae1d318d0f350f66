#!/bin/sh
# npm runs this in the installed package, to compile the addon and the BPF programs.
set -eu

# prepare.sh leaves this mark, in a global install from a git URL.
if [ -e node_modules/.incomplete ]; then
  rm -r node_modules
  npm install --global=false --prefix . --omit=dev --ignore-scripts --no-package-lock --no-audit --no-fund
fi
exec npm run --global=false build:native
