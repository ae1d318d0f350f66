import assert from 'node:assert/strict';
import { test } from 'node:test';
import fc from 'fast-check';
import { TagBits } from '../../../src/datapath/maps/layout.gen.ts';
import { BLOCK_SIZE, blockOf } from '../../../src/datapath/netfilter/fallback.ts';
import { backendField, frontendField, tagField } from '../../../src/datapath/netfilter/fields.ts';
import { ALL_SETS, ORIGINS, SETS, SUBLISTS } from '../../../src/datapath/netfilter/sets.ts';
import { familyOf } from '../../../src/net/address.ts';
import { NftWriter } from '../../../src/sync/writers/nft-map.ts';
import { Tags } from '../../../src/sync/writers/tags.ts';
import { clusters, pods, portsOf, service, slice } from './fixtures.ts';
import { startAgent } from './memory-agent.ts';

const RULESET = { masqueradeBit: 14, localhostNodePorts: true, pods: {} };
const NODE = {
  seed: 1,
  masqueradeAll: false,
  hasDetector: { IPv4: true, IPv6: true },
  nodePortIPs: [],
  yielded: [],
};

const numberIn = (field) => Buffer.from(field, 'latin1').readUInt32LE();

/** The table and the map of tags. It refuses what the kernel would, and checks itself at each write. */
class Kernel {
  sets = new Map(ALL_SETS.map((set) => [set, new Map()]));
  tags = new Map();
  hasRules = false;
  writesLeft = Infinity;

  #write(change) {
    if (this.writesLeft-- <= 0) throw new Error('killed');
    change();
    assert.ok(this.hasRules || this.tags.size === 0, 'no rule could apply the tags');
    for (const { key, value } of this.tags.values()) {
      if (key.address === '::' || key.port === 0) continue;
      const backends = this.sets.get(SETS[familyOf(key.address)].backends);
      assert.equal(backends.get(tagField(value.priority)), backendField(key.address, key.port));
    }
  }

  async writerFor(cache) {
    const { sets, tags } = this;
    const nameOf = ({ id, address, port }) => `${id} ${address} ${port}`;
    const table = {
      installSets: () => this.hasRules,
      installRules: () => (this.hasRules = true),
      async *elementsOf(set) {
        yield [...sets.get(set)].map(([key, value]) => ({ key, value }));
      },
      change: (changes) =>
        this.#write(() => {
          for (const { set, key, from } of changes) {
            if (from !== undefined) assert.ok(sets.get(set).delete(key), 'no such element');
          }
          for (const { set, key, to } of changes.filter(({ to }) => to !== undefined)) {
            assert.ok(!sets.get(set).has(key), 'the element exists');
            sets.get(set).set(key, to);
          }
        }),
    };
    const map = {
      capacity: Infinity,
      async *batches() {
        yield [...tags.values()].map((entry) => ({ ...entry, intact: true }));
      },
      write: (entries) =>
        this.#write(() => entries.forEach((each) => tags.set(nameOf(each.key), each))),
      delete: (keys) => this.#write(() => keys.forEach((key) => tags.delete(nameOf(key)))),
    };
    const writer = new NftWriter({ cache, table, tags: new Tags({ tables: { tags: map } }) });
    await writer.rebuild(RULESET, NODE, { readTags: true, urgent: () => [] });
    return writer;
  }

  /** Every backend that the rules could pick for a packet that has no tag, once for each slot. */
  fallbackOf({ address, protocol, port }, origin) {
    const sets = SETS[familyOf(address)];
    const slotsOf = (list) =>
      Array.from({ length: (list % BLOCK_SIZE) + 1 }, (_, slot) => tagField(blockOf(list) + slot));
    const list = numberIn(this.sets.get(sets[origin]).get(frontendField(address, protocol, port)));
    if (list === TagBits.REJECT) return [];
    const slots = slotsOf(list).flatMap((slot) => {
      const sublist = this.sets.get(SUBLISTS).get(slot);
      return sublist ? slotsOf(numberIn(sublist)) : slot;
    });
    return slots.flatMap((slot) => this.sets.get(sets.backends).get(slot) ?? []);
  }

  /** Whether the rules would apply the tag to a packet for this frontend. */
  honours({ address, protocol, port }, tag) {
    const key = frontendField(address, protocol, port) + tagField(blockOf(tag));
    return this.sets.get(SETS[familyOf(address)].frontends).has(key);
  }

  get size() {
    return [...this.sets.values()].reduce((sum, { size }) => sum + size, this.tags.size);
  }
}

function assertServes(kernel, ports) {
  for (const port of ports.values()) {
    for (const frontend of port.frontends) {
      for (const origin of ORIGINS) {
        const isLocal =
          frontend.kind === 'ClusterIP'
            ? port.internalLocal
            : port.externalLocal && origin === 'outside';
        const set =
          port.backends.Cluster.length > 0 ? port.backends[isLocal ? 'Local' : 'Cluster'] : [];
        const allowed = new Set(set.map((each) => backendField(each.address, each.port)));
        const reached = new Set(kernel.fallbackOf(frontend, origin));
        const isSticky = port.affinitySeconds > 0 || port.algorithm === 'source-hash';
        assert.deepEqual(
          [...reached].filter((each) => !allowed.has(each)),
          [],
        );
        assert.equal(reached.size, Math.min(allowed.size, isSticky ? 1 : Infinity));
        for (const each of set)
          assert.ok(kernel.tags.has(`${port.id} ${each.address} ${each.port}`));
      }
      for (const { key, value } of kernel.tags.values()) {
        if (key.address === '::' || key.port === 0) continue;
        assert.equal(kernel.honours(frontend, value.priority), key.id === port.id);
      }
    }
  }
}

test('follows any series of changes and kills, and leaves nothing behind', async () => {
  const steps = fc.array(fc.record({ cluster: clusters, killAt: fc.nat(5) }), { maxLength: 4 });
  await fc.assert(
    fc.asyncProperty(steps, async (all) => {
      const [agent, kernel] = [await startAgent(), new Kernel()];
      let writer = await kernel.writerFor(agent.cache);
      for (const { cluster, killAt } of [
        ...all,
        { cluster: { services: [], slices: [] }, killAt: 9 },
      ]) {
        const before = [...agent.cache.ids()];
        await agent.serve(cluster);
        kernel.writesLeft = killAt;
        const failure = await writer
          .update(new Set([...before, ...agent.cache.ids()]), NODE)
          .catch((error) => error);
        kernel.writesLeft = Infinity;
        if (failure) {
          assert.equal(failure.message, 'killed');
          writer = await kernel.writerFor(agent.cache);
        }
        assertServes(kernel, portsOf(cluster));
        const isScheduled = [...agent.cache.ports()].some(({ record }) => record?.balancing);
        if (!isScheduled) assert.equal((await kernel.writerFor(agent.cache)).writes, 0);
      }
      assert.equal(kernel.size, 0);
    }),
    { seed: 1, numRuns: 150 },
  );
});

async function serving(count, options) {
  const [agent, kernel] = [await startAgent(), new Kernel()];
  const writer = await kernel.writerFor(agent.cache);
  const change = async (endpoints) => {
    const cluster = { services: [service('web', options)], slices: [slice('web', endpoints)] };
    const before = writer.writes;
    await agent.serve(cluster);
    await writer.update(agent.cache.ids(), NODE);
    assertServes(kernel, portsOf(cluster));
    return writer.writes - before;
  };
  await change(pods(count));
  return change;
}

test('one endpoint costs a few writes at any size', async () => {
  for (const options of [{}, { algorithm: 'maglev' }]) {
    for (const size of [3, 16, 256, 512, 900]) {
      const change = await serving(size, options);
      for (const endpoints of [pods(size + 1), pods(size + 1).slice(1)]) {
        const writes = await change(endpoints);
        assert.ok(writes > 0 && writes <= 10, `${writes} writes at ${size}`);
      }
    }
  }
});

test('a port whose endpoints come and go, across restarts, holds no more than a new one', async () => {
  const [agent, kernel] = [await startAgent(), new Kernel()];
  const sizes = new Set();
  let writer = await kernel.writerFor(agent.cache);
  for (let first = 0; first < 40; first++) {
    const endpoints = pods(first + 3).slice(first);
    await agent.serve({ services: [service('web')], slices: [slice('web', endpoints)] });
    if (first % 25 === 24) writer = await kernel.writerFor(agent.cache);
    await writer.update(agent.cache.ids(), NODE);
    sizes.add(kernel.size);
  }
  assert.equal(sizes.size, 1);
});

test('only the UDP flows of a backend that has gone are looked at', async () => {
  const [agent, kernel] = [await startAgent(), new Kernel()];
  const writer = await kernel.writerFor(agent.cache);
  const ports = [{ name: '', protocol: 'UDP', port: 53, nodePort: 0 }];
  const after = async (endpoints) => {
    const offered = { ports: [{ name: '', protocol: 'UDP', port: 8080 }] };
    await agent.serve({
      services: [service('dns', { ports })],
      slices: [slice('dns', endpoints, offered)],
    });
    await writer.update(agent.cache.ids(), NODE);
    return writer.takeUdpFlows().map(({ backend }) => backend?.address ?? 'all');
  };
  const [first, second] = pods(2);

  assert.deepEqual(await after([first]), ['all']);
  assert.deepEqual(await after([first, second]), []);
  await writer.rebuild(RULESET, NODE, { readTags: false, urgent: () => [] });
  assert.deepEqual(await after([second]), [first.address]);
  assert.deepEqual(await after([]), [second.address]);
  assert.deepEqual(await after([first]), ['all']);
});
