// Whether the agent stays responsive, and small, while it is busy.
import { setTimeout as sleep } from 'node:timers/promises';
import { metric } from '../../test/lab/agent.ts';
import { waitFor } from '../../test/lab/index.ts';
import type { Session } from '../measure.ts';
import { mapMebibytes, peakMebibytes } from '../memory.ts';
import { timeToHook } from './new-device.ts';
import { fillerSlice, inParallel, replace } from './population.ts';
import type { Stage } from './stage.ts';

const BURST = 2000;
const DEVICE_PERIOD_MS = 250;
let pods = 0;

export async function measureBurst(
  stage: Stage,
  services: number,
  endpoints: number,
  record: Session['record'],
): Promise<void> {
  const { node, lab } = stage;
  const agent = node.holdfast.daemon?.child;
  await lab.synced();
  const recordNewDevices = async (during: string, work: Promise<unknown>): Promise<void> => {
    const done = work.then(() => true);
    do record(`hooking a new device ${during}, ms`, 'holdfast', await timeToHook(node));
    while (!(await Promise.race([done, sleep(DEVICE_PERIOD_MS, false)])));
  };
  const watch = async (during: string, work: Promise<unknown>): Promise<void> => {
    const [slowest, newPod] = await Promise.all([
      slowestHealthCheck(stage, work),
      addPod(stage),
      recordNewDevices(during, work),
    ]);
    record(`slowest health check ${during}, ms`, 'holdfast', slowest);
    record(`making a pod and serving it ${during}, ms`, 'holdfast', newPod);
  };
  await watch('when idle', sleep(1000));

  const changeSlices = (offset: number): Promise<void> =>
    inParallel(
      Array.from({ length: BURST }, (_, i) => fillerSlice(i % services, endpoints, offset)),
      (slice) => replace(lab.controlPlane.api, slice),
    );
  const start = performance.now();
  const burst = changeSlices(1).then(() => {
    record(
      'burst that the API server managed, changes/s',
      'holdfast',
      (1000 * BURST) / (performance.now() - start),
    );
  });
  await watch('in a burst', burst);

  // The server cannot write as fast as the agent can follow, so changes are made to pile up.
  agent?.kill('SIGSTOP');
  await changeSlices(2);
  await stage.changeUnwatched();
  const backlog = stage
    .timeToAnswer(() => agent?.kill('SIGCONT'))
    .then((ms) => {
      record('backlog that the agent applied, changes/s', 'holdfast', (1000 * BURST) / (ms ?? NaN));
    });
  await watch('in that backlog', backlog);

  // A restarted server cannot resume a watch from before its latest change, so the agent must list.
  const lists = (): Promise<number> => metric(node, 'holdfast_api_lists_total');
  const before = await lists();
  agent?.kill('SIGSTOP');
  await stage.changeUnwatched();
  await lab.controlPlane.restartServer();
  agent?.kill('SIGCONT');
  await watch(
    'in a relist',
    waitFor('a relist', async () => (await lists()) > before, { intervalMs: 200 }),
  );
  await lab.synced();
  const peak = peakMebibytes(agent?.pid ?? NaN);
  record('process peak after all these, MiB', 'holdfast', peak);
  record('agent and maps after all these, MiB', 'holdfast', peak + mapMebibytes(node));
}

async function slowestHealthCheck({ node }: Stage, work: Promise<unknown>): Promise<number> {
  const done = work.then(() => true);
  let slowest = 0;
  do {
    const start = performance.now();
    await node.get('http://127.0.0.1:10256/livez');
    slowest = Math.max(slowest, performance.now() - start);
  } while (!(await Promise.race([done, sleep(20, false)])));
  return slowest;
}

async function addPod({ lab, node }: Stage): Promise<number> {
  const start = performance.now();
  await lab.addPod(`late-${++pods}`, node, { serve: false });
  return performance.now() - start;
}
