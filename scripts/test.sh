#!/bin/sh
# Usage: test.sh [test|lab|full]
# Sets up, lints and runs the tests. `lab` adds the slow ones that need only the lab, and `full`
# those that build images or boot virtual machines.
set -eu
cd "$(dirname "$0")/.."

# Usage: run_tests FILES-AT-A-TIME MINUTES-FOR-EACH FIND-ARGUMENT...
run_tests() {
  concurrency=$1
  timeout_ms=$(($2 * 60000))
  shift 2
  find "$@" -name '*.test.ts' | sort | xargs --no-run-if-empty node --import tsx --test \
    --test-reporter=spec --test-concurrency="$concurrency" --test-timeout="$timeout_ms"
}

if [ "$(id -u)" != 0 ]; then
  echo 'The tests load BPF programs and make network namespaces: run them as root.' >&2
  exit 1
fi

use=${1:-test}
if [ "$use" = test ]; then sh scripts/setup.sh test; else sh scripts/setup.sh full; fi
sh scripts/lint.sh
run_tests "$(nproc)" 5 test/unit test/packet

# These spend much of their time waiting, so one more than there are cores.
at_a_time=$(($(nproc) + 1))
case $use in
  test) run_tests "$at_a_time" 12 test/e2e ;;
  lab)
    export LAB_FULL=1
    run_tests "$at_a_time" 15 test/e2e test/slow ! -name 'kernels.*' ! -name 'daemonset.*' ! -name 'package.*'
    ;;
  full)
    export LAB_FULL=1
    run_tests "$at_a_time" 60 test/e2e test/slow
    ;;
esac
