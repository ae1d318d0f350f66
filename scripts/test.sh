#!/bin/sh
# Usage: test.sh [test|full]
# Sets up, lints and runs the tests. `full` adds the slow ones.
set -eu
cd "$(dirname "$0")/.."

# Usage: run_tests FILES-AT-A-TIME MINUTES-FOR-EACH FOLDER...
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
sh scripts/setup.sh "$use"
sh scripts/lint.sh
run_tests "$(nproc)" 5 test/unit test/packet
# These spend much of their time waiting, so one more than there are cores.
run_tests $(($(nproc) + 1)) 12 test/e2e
if [ "$use" = full ]; then run_tests $(($(nproc) + 1)) 45 test/slow; fi
