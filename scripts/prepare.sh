#!/bin/sh
# npm runs this to compile the TypeScript: in a checkout, before packing, and in a git clone.
set -eu

if [ ! -e node_modules/.bin/tsc ]; then
  cat >&2 <<'END'
Holdfast cannot be compiled, because its development dependencies are not installed.
In a checkout, run "npm ci --include=dev". npm never installs them for "--global" with a git URL:
run "npm pack URL", and then install that tarball.
END
  exit 1
fi
exec npm run build:js
