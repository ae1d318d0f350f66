#!/bin/sh
# Usage: await-agent PORT
# The shipped pod's start-up probe. It waits until the agent is ready, or has had a minute to be:
# an agent that is alive but cannot reach the API server must not be restarted.
exec node --input-type=module --eval '
  import { setTimeout } from "node:timers/promises";
  const isOk = (path) =>
    fetch(`http://127.0.0.1:${process.argv[1]}${path}`).then(({ ok }) => ok, () => false);
  while (!(await isOk(performance.now() < 60_000 ? "/readyz" : "/livez"))) await setTimeout(250);
  process.exit();' "$1"
