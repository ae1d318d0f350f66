#!/bin/sh
# Builds the addon and the BPF programs into build/. Arguments go to "cmake-js build".
set -eu

need() {
  package=$1
  shift
  for tool; do command -v "$tool" >/dev/null && return; done
  echo "Holdfast needs $1 to build. On Debian: apt-get install $package" >&2
  exit 1
}
need cmake cmake
need g++ g++ clang++
need make make ninja

# cmake-js takes a cache for success, but a failed configuration leaves one too.
[ -e build/build.ninja ] || [ -e build/Makefile ] || rm -f build/CMakeCache.txt
# A cache from before the folder was moved is of no use either.
grep -qsxF "CMAKE_HOME_DIRECTORY:INTERNAL=$(pwd -P)" build/CMakeCache.txt || rm -rf build
exec cmake-js build --log-level error "$@"
