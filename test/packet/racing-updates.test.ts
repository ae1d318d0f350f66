import assert from 'node:assert/strict';
import { test } from 'node:test';
import { MessageChannel, receiveMessageOnPort, Worker } from 'node:worker_threads';
import fc from 'fast-check';
import { BpfMaps } from '../../src/sync/writers/bpf-maps.ts';
import { builtFile } from '../../src/datapath/bpf/addon.ts';
import { MapCache } from '../../src/sync/map-cache.ts';
import { planWrites } from '../../src/sync/plan/plan.ts';
import type { ProxiedPort } from '../../src/model/proxied-port.ts';
import { endpoint, portsOf, service, slice } from '../unit/sync/fixtures.ts';
import { frameOf, HOSTS, POD_VETH, Rig } from './rig.ts';
import { TCP } from './wire.ts';

const CLUSTER_IPS = [HOSTS.IPv4.service, HOSTS.IPv4.other];
const STATES = 64;

/** A new port name is a new port id, so the frontend moves while its old entries are removed. */
function statesOf(nth: number) {
  const shapes = fc.record({
    hosts: fc.uniqueArray(fc.integer({ min: 1, max: 40 }), { minLength: 1, maxLength: 8 }),
    name: fc.constantFrom('blue', 'blue', 'green'),
    internalPolicy: fc.constantFrom('Cluster' as const, 'Local' as const),
  });
  return fc
    .sample(shapes, { seed: nth, numRuns: STATES })
    .map(({ hosts, name, internalPolicy }) => {
      const port = { name, protocol: 'TCP' as const, port: 80, nodePort: 0 };
      const endpoints = hosts.map((host) =>
        endpoint(`10.244.${10 + nth}.${host}`, { nodeName: 'here' }),
      );
      const [proxied] = portsOf({
        services: [
          service(`s${nth}`, { clusterIPs: [CLUSTER_IPS[nth]], ports: [port], internalPolicy }),
        ],
        slices: [slice(`s${nth}`, endpoints, { ports: [port] })],
      });
      return proxied;
    });
}

test('a packet that races an update goes to an old or a new backend of its own Service', async (t) => {
  const rig = await Rig.load();
  const tables = new BpfMaps({
    tables: rig.tables,
    reserve: () => assert.fail('the tables are large enough'),
  });
  const [first, second] = [statesOf(0), statesOf(1)];
  const states = first.map((port, n) => [port, second[n]]);
  const cache = new MapCache();
  const enter = (state: number) => {
    const changes = new Map<bigint, ProxiedPort | undefined>(
      [...cache.ids()].map((id) => [id, undefined]),
    );
    for (const port of states[state % STATES]) changes.set(port.id, port);
    for (const batch of planWrites(cache, changes)) {
      tables.write(batch);
      for (const entry of batch.entries) cache.set(entry);
    }
  };
  enter(0);

  // Four times the flow table, so each SYN finds its last flow evicted and picks afresh.
  const frames = Array.from({ length: 4096 }, (_, n) => ({
    service: n % 2,
    bytes: frameOf({
      protocol: 'TCP',
      from: [HOSTS.IPv4.pod, 10_000 + n],
      to: [CLUSTER_IPS[n % 2], 80],
      flags: TCP.SYN,
    }),
  }));
  const progress = new Int32Array(new SharedArrayBuffer(4));
  const { port1: results, port2: reply } = new MessageChannel();
  const workerData = {
    addonFile: builtFile('holdfast.node'),
    program: rig.descriptorOf('tc_ingress'),
    context: new Uint32Array(48).fill(POD_VETH, 9, 11).buffer,
    allowed: states.map((ports) =>
      ports.map(({ backends }) => backends.Cluster.map(({ address }) => address)),
    ),
    packets: { least: 200_000, raced: 1000, most: 10_000_000 },
    frames,
    progress,
    reply,
  };
  new Worker(new URL('racing-sender.js', import.meta.url), {
    workerData,
    transferList: [reply],
    execArgv: [],
  });

  const deadline = performance.now() + 200_000;
  let result;
  while (!(result = receiveMessageOnPort(results)) && performance.now() < deadline) {
    enter(progress[0] + 1);
    Atomics.add(progress, 0, 1);
  }
  const { sent, raced, faults } = result?.message ?? assert.fail('the sender did not finish');
  t.diagnostic(`${sent} packets and ${progress[0]} updates; ${raced} packets saw one end`);
  assert.deepEqual(faults, []);
  assert.ok(raced >= workerData.packets.raced, 'too few packets met an update');
});
