// A real application: Redis under its own benchmark, from Debian's redis-tools.
import { symlinkSync } from 'node:fs';
import { join } from 'node:path';
import { type Host, run, scratchDirectory } from '../../test/lab/index.ts';
import type { Target } from '../../test/lab/traffic/types.ts';

export const REDIS_PORT = 6379;
const [CLIENTS, REQUESTS] = [8, 6000];

/** Like the other measures, both ends run on one CPU. */
async function onFirstCpu(): Promise<string[]> {
  const allowed = await run(['grep', 'Cpus_allowed_list', '/proc/self/status']);
  return ['taskset', '--cpu-list', /\d+/.exec(allowed)?.[0] ?? '0'];
}

export async function serveRedis(host: Host): Promise<void> {
  // It is one program, which goes by its name. Debian's redis-server adds this link, and a daemon.
  const server = join(scratchDirectory('redis'), 'redis-server');
  symlinkSync('/usr/bin/redis-check-rdb', server);
  const options = ['--port', `${REDIS_PORT}`, '--protected-mode', 'no', '--save', ''];
  await host.spawn([...(await onFirstCpu()), server, ...options]).waitForOutput(/Ready to accept/);
}

export async function redisGetsPerSecond(host: Host, { address, port }: Target): Promise<number> {
  const options = `-h ${address} -p ${port} -c ${CLIENTS} -n ${REQUESTS} -t get --csv`.split(' ');
  const report = await host.run([...(await onFirstCpu()), 'redis-benchmark', ...options]);
  const rate = Number(/"GET","([\d.]+)"/.exec(report)?.[1]);
  if (!(rate > 0)) throw new Error(`redis-benchmark said: ${report}`);
  return rate;
}
