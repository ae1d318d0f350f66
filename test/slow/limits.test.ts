// The agent under a pod's limits, in a cgroup made for it.
import assert from 'node:assert/strict';
import { renameSync, truncateSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { test } from 'node:test';
import { setTimeout as sleep } from 'node:timers/promises';
import {
  createAll,
  fillers,
  fillerSlice,
  inParallel,
  replace,
} from '../../bench/control/population.ts';
import { metric } from '../lab/agent.ts';
import { eventually, IS_WIDEST, Lab } from '../lab/index.ts';
import { LimitedCgroup } from '../lab/limited-cgroup.ts';

const SERVICES = IS_WIDEST ? 5000 : 1500;
const ENDPOINTS = 5;
/** As in deploy/holdfast.yaml. */
const PROBE_TIMEOUT_MS = 5000;
/** A freshness check that has not failed, but waits for an API server that shares these cores. */
const CHECK_IS_LATE = /"problems":\["the data from \S+ is \d+ s old"\]/;

test(`${SERVICES} Services with churn: no OOM kill and no failed probe`, async (t) => {
  const lab = await Lab.start({ nodes: 1, proxy: 'none' });
  const [node] = lab.nodes;
  const agent = node.holdfast;
  const { api } = lab.controlPlane;
  await createAll(api, fillers(0, SERVICES, ENDPOINTS));

  const cgroup = await LimitedCgroup.create({ mebibytes: 200, millicores: 200 });
  t.after(async () => {
    // The keeper is in the cgroup too.
    await lab.stop();
    await cgroup.remove();
  });
  agent.program = cgroup.enter(agent.program);
  agent.launch();
  await eventually(() => agent.ready(), { timeoutMs: 120_000 });
  const before = await metric(node, 'holdfast_table_writes_total');

  const churn = async () => {
    const numbers = Array.from({ length: SERVICES }, (_, number) => number);
    await inParallel(numbers, (number) => replace(api, fillerSlice(number, ENDPOINTS, 1)));
    await lab.synced();
  };
  const churned = churn().then(() => true);
  do {
    for (const url of ['10256/livez', '10256/readyz', '10249/metrics']) {
      const started = performance.now();
      const { status, body } = await node.get(`http://127.0.0.1:${url}`);
      assert.ok(status === 200 || CHECK_IS_LATE.test(body), `${url}: ${body}`);
      assert.ok(performance.now() - started < PROBE_TIMEOUT_MS, `${url} timed out`);
    }
  } while (!(await Promise.race([churned, sleep(1000, false)])));

  await eventually(() => agent.ready());
  assert.ok((await metric(node, 'holdfast_table_writes_total')) >= before + SERVICES);
  const { oomKills, throttledPeriods, peakMebibytes } = cgroup.usage();
  t.diagnostic(`peak ${peakMebibytes} MiB; throttled in ${throttledPeriods} periods`);
  assert.ok(throttledPeriods > 0 && peakMebibytes > 30, 'the limits were in force');
  assert.equal(oomKills, 0);
});

test('manifests that would not fit in 300 MiB are refused, and the agent goes on', async (t) => {
  const lab = await Lab.start({ nodes: 1, proxy: 'none', source: 'manifests' });
  const agent = lab.nodes[0].holdfast;
  const cgroup = await LimitedCgroup.create({ mebibytes: 300, millicores: 2000 });
  t.after(async () => {
    await lab.stop();
    await cgroup.remove();
  });
  await cgroup.reveal();
  agent.program = cgroup.enter(agent.program);
  await agent.start();

  const draft = join(lab.manifests.directory, '.draft');
  const publish = (name) => renameSync(draft, join(lab.manifests.directory, name));
  writeFileSync(draft, '');
  truncateSync(draft, 250 * 2 ** 20);
  publish('large.yaml');
  await agent.daemon.waitForOutput(/large\.yaml.*larger than 18 MiB, a sixteenth/);
  // Each of these objects takes twenty times its length.
  writeFileSync(draft, `[${'{},'.repeat(5 * 2 ** 20)}{}]`);
  publish('dense.yaml');
  await agent.daemon.waitForOutput(/dense\.yaml.*its parser ended with SIGABRT/);
  await lab.synced();
  assert.equal(cgroup.usage().oomKills, 0);
});
