import assert from 'node:assert/strict';
import { readdirSync } from 'node:fs';
import { test } from 'node:test';
import { TABLES } from '../../src/sync/plan/entries.ts';
import { metric, withoutLoss, withPins } from '../lab/agent.ts';
import { endpointSlice, eventually, Lab, service, udp, waitFor } from '../lab/index.ts';

const LIMIT = 60_000;

const REPORT_HEAP =
  'process.on("SIGUSR2", () => { gc(); console.log("heap", process.memoryUsage().heapUsed); })';

const lab = await Lab.start({ nodes: 1, proxy: 'none' });
const [node] = lab.nodes;
const agent = node.holdfast;
agent.program = agent.program.toSpliced(
  1,
  0,
  '--expose-gc',
  `--import=data:text/javascript,${REPORT_HEAP}`,
);
await agent.start([`--max-table-entries=${LIMIT}`]);
const [pod, server, outsider] = await Promise.all([
  lab.addPod('pod', node, { serve: false }),
  lab.addPod('server', node),
  lab.addOutsider('outsider', node),
]);
const clients = { pod, node, outsider };
const web = await lab.expose('web', { backends: [server] });

/** Counted in the kernel, not by the agent. */
const occupancy = () =>
  withPins(node, (tables) => Promise.all(TABLES.map((name) => tables[name].map.count())));
const baseline = await occupancy();
const backAtBaseline = () => eventually(async () => assert.deepEqual(await occupancy(), baseline));

const range = (length: number) => Array.from({ length }, (_, n) => n);
/** Addresses that no pod has. No test sends anything to them. */
const absentPods = (count: number, first = 0) =>
  range(count).map((n) => `10.244.${100 + ((first + n) >> 8)}.${(first + n) & 255}`);

/** 500 UDP ports. A slice holds 100 ports at most. */
function wideService(name: string, address: string, endpoints: readonly string[]) {
  const ports = range(500).map((n) => ({ name: `p${n}`, protocol: 'UDP', port: 1000 + n }));
  const slices = range(5).map((n) =>
    endpointSlice(name, {
      name: `${name}-${n}`,
      ports: ports.slice(100 * n, 100 * (n + 1)).map((port) => ({ ...port, port: 8080 })),
      endpoints,
    }),
  );
  return [...slices, service(name, { clusterIPs: [address], ports })];
}

const first = wideService('first', '10.96.9.1', absentPods(100));
const second = wideService('second', '10.96.9.2', absentPods(100));

test('500 ports on 100 pods make a table grow, with no request lost', async () => {
  const capacity = () => withPins(node, ({ members }) => members.capacity);
  assert.ok((await capacity()) < 50_000);
  await withoutLoss(clients, web, async () => {
    await lab.apply(...first);
    await waitFor('every port', () =>
      withPins(node, async ({ members }) => (await members.map.count()) > 50_000),
    );
  });
  assert.ok((await capacity()) > 50_000);
});

test('a Service that does not fit is named, and the others go on changing', async () => {
  await withoutLoss(clients, web, async () => {
    await lab.apply(...second);
    await agent.daemon!.waitForOutput(/does not fit.*service=default\/second.*--max-table-entries/);
    const small = await lab.expose('small', { backends: [server] });
    assert.equal((await pod.probe(small.clusterIP())).backend, 'server');
    await small.delete();
  });
  assert.equal((await pod.probe(udp('10.96.9.2', 1000))).verdict, 'unreachable');
  assert.equal(
    await metric(node, 'holdfast_services_with_warnings{reason="ServiceDoesNotFit"}'),
    1,
  );
  await waitFor('an Event', async () => {
    const events = await lab.controlPlane.api.list<{
      reason: string;
      involvedObject: { name: string };
    }>('/api/v1/events');
    return events.some(
      ({ reason, involvedObject }) =>
        reason === 'ServiceDoesNotFit' && involvedObject.name === 'second',
    );
  });

  const { status, stdout } = await agent.cli('explain', '10.96.9.2:1000', '--proto=udp');
  assert.equal(status, 1);
  assert.match(stdout, /Warning +ServiceDoesNotFit[^]*Maps differ +names: \w+ is absent/);
});

test('a delete makes room, which the refused Service takes', async () => {
  await lab.delete(...first.toReversed());
  await agent.daemon!.waitForOutput(/no longer applies service=default\/second/);
  await lab.apply(...wideService('second', '10.96.9.2', [server.address.IPv4]));
  await eventually(async () =>
    assert.equal((await pod.probe(udp('10.96.9.2', 1499))).backend, 'server'),
  );

  await lab.delete(...second);
  await backAtBaseline();
});

test('after an hour of churn, the maps, descriptors and memory are where they were', async (t) => {
  const { pid } = agent.daemon!;
  const descriptors = () => readdirSync(`/proc/${pid}/fd`).length;
  const heapKiB = async () => {
    const reports = () => [...agent.output().matchAll(/^heap (\d+)$/gm)];
    const { length } = reports();
    process.kill(pid, 'SIGUSR2');
    return Math.round(
      Number((await waitFor('the size of the heap', () => reports()[length]))[1]) / 1024,
    );
  };
  const before = { descriptors: descriptors(), heapKiB: await heapKiB() };

  // 3,600 changes, which a cluster with one change a second sees in an hour, and ten pods.
  const ports = [{ name: '', protocol: 'UDP', port: 8080 }];
  const lifeOf = async (n: number) => {
    const name = `churn-${n}`;
    const spec = service(name, {
      ports: [{ protocol: 'UDP', port: 53 }],
      internalTrafficPolicy: 'Local',
    });
    const sliceAt = (step: number) =>
      endpointSlice(name, {
        ports,
        endpoints: absentPods(20, n + 3 * step).map((address, nth) => ({
          addresses: [address],
          nodeName: nth % 2 ? node.name : 'elsewhere',
          conditions: { ready: nth > 2, terminating: nth <= 2 },
        })),
      });
    await lab.apply(spec, ...range(33).map(sliceAt));
    await lab.delete(...(n % 2 ? [spec, sliceAt(0)] : [sliceAt(0), spec]));
  };
  for (const round of range(10)) {
    const visitor = await lab.addPod(`visitor${round}`, node, { serve: false });
    await Promise.all(range(10).map((n) => lifeOf(10 * round + n)));
    await lab.remove(visitor);
  }
  await lab.synced();

  await backAtBaseline();
  await waitFor('descriptors to be closed', () => descriptors() <= before.descriptors);
  const after = await heapKiB();
  t.diagnostic(`live heap: ${before.heapKiB} KiB, then ${after} KiB`);
  // The allowance is for code compiled meanwhile.
  assert.ok(after < before.heapKiB + 2048);
  assert.equal(await metric(node, 'holdfast_table_repairs_total'), 0);
});
