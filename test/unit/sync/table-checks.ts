// Reads tables as the datapath does, and judges what a packet would meet.
import assert from 'node:assert/strict';
import { SCHEDULE_PAGE_SIZE } from '../../../src/datapath/maps/layout.gen.ts';
import { isWhole } from '../../../src/sync/plan/entries.ts';
import { SCOPES } from '../../../src/model/endpoints.ts';
import { formatDestination } from '../../../src/model/frontends.ts';
import { type Backend, type ProxiedPort, schedulesOf } from '../../../src/model/proxied-port.ts';
import { type ScheduleReference, tableOf } from '../../../src/model/schedule.ts';
import { formatCidr } from '../../../src/net/cidr.ts';
import type { MemoryTables } from './memory-tables.ts';

const show = ({ address, port, onNode }: Backend) => `${address} ${port} ${onNode}`;

function whole<T>(content: T | 'damaged' | undefined, what: string): T {
  assert.ok(isWhole(content), `${what} is missing or damaged`);
  return content;
}

function pagesOf(tables: MemoryTables, { id, length }: ScheduleReference) {
  return Array.from({ length: Math.ceil(length / SCHEDULE_PAGE_SIZE) }, (_, page) =>
    whole<Uint16Array>(
      tables.read({ table: 'schedules', id, page, value: undefined }).value,
      'a page',
    ),
  );
}

function follow(tables: MemoryTables, id: bigint) {
  whole(tables.read({ table: 'names', id, value: undefined }).value, 'a name');
  const entry = tables.all('ports').find((each) => each.id === id);
  const record = whole(entry?.value, 'a port');
  const slots = (scope: 'Cluster' | 'Local', length: number) => {
    const schedule = record.balancing?.[scope];
    const set = schedule ? { id: schedule.id, scope: 'Cluster' as const } : { id, scope };
    if (schedule) pagesOf(tables, schedule);
    return Array.from({ length }, (_, index) => {
      const { value } = tables.read({ table: 'backends', ...set, index, value: undefined });
      const backend = whole<Backend>(value, 'a slot');
      return { ...backend, port: backend.port || (schedule?.targetPort ?? 0) };
    });
  };
  return {
    record,
    Cluster: slots('Cluster', record.clusterCount),
    Local: slots('Local', record.localCount),
    members: tables.all('members').filter((each) => each.id === id),
    ranges: tables
      .all('source_ranges')
      .filter((each) => each.id === id)
      .map(({ range }) => formatCidr(range)),
  };
}

/** Every frontend leads where one of the states that the tables are passing between would send it. */
export function assertBetween(tables: MemoryTables, states: readonly (readonly ProxiedPort[])[]) {
  const frontends = new Map(tables.all('services').map((each) => [formatDestination(each), each]));
  const [first = [], ...others] = states.map((ports) =>
    ports.flatMap((port) => port.frontends.map(formatDestination)),
  );
  for (const destination of first.filter((each) => others.every((all) => all.includes(each)))) {
    assert.ok(frontends.has(destination), `${destination} has vanished`);
  }

  for (const [destination, entry] of frontends) {
    const { id, kind } = whole(entry.value, destination);
    const versions = states.flat().filter((port) => port.id === id);
    const owners = versions.filter((port) =>
      port.frontends.some((each) => formatDestination(each) === destination && each.kind === kind),
    );
    assert.ok(owners.length > 0, `${destination} leads to another Service`);

    const found = follow(tables, id);
    for (const scope of SCOPES) {
      const allowed = versions.flatMap((port) => port.backends[scope].map(show));
      if (versions.every((port) => port.backends[scope].length > 0)) {
        assert.ok(found[scope].length > 0, `${destination} has no ${scope} backend`);
      }
      for (const backend of found[scope]) {
        assert.ok(allowed.includes(show(backend)), `${destination} leads to ${show(backend)}`);
        if (entry.protocol !== 'UDP' && versions.some((port) => port.affinitySeconds === 0))
          continue;
        const member = found.members.find(({ address }) => address === backend.address);
        assert.ok(whole(member?.value, 'a member')[`in${scope}`], 'a member is not in its set');
      }
    }

    const guards = versions.flatMap(({ sourceRanges }) =>
      sourceRanges ? [sourceRanges.map(formatCidr)] : [],
    );
    if (found.record.guarded) {
      assert.ok(
        guards.some((ranges) => ranges.every((range) => found.ranges.includes(range))),
        'a range is missing',
      );
    } else if (kind === 'LoadBalancer') {
      assert.ok(
        owners.some((port) => !port.sourceRanges),
        `${destination} is unguarded`,
      );
    }
  }
}

/** The tables hold these ports and nothing else. */
export function assertHolds(tables: MemoryTables, ports: readonly ProxiedPort[]) {
  assertBetween(tables, [ports]);
  let entries = 0;
  for (const port of ports) {
    const found = follow(tables, port.id);
    const { affinitySeconds, internalLocal, externalLocal, sourceRanges, members, backends } = port;
    const { balancing, ...record } = found.record;
    assert.equal(balancing?.algorithm ?? 'random', port.algorithm);
    assert.equal(balancing?.skipDeadBackends ?? false, port.skipDeadBackends);
    assert.deepEqual(record, {
      clusterCount: backends.Cluster.length,
      localCount: backends.Local.length,
      affinitySeconds,
      internalLocal,
      externalLocal,
      guarded: sourceRanges !== undefined,
    });
    for (const scope of SCOPES) {
      assert.deepEqual(found[scope].map(show).sort(), backends[scope].map(show).sort());
      const schedule = port.schedules?.[scope];
      assert.equal(balancing?.[scope]?.id, schedule?.id);
      assert.equal(balancing?.[scope]?.length, schedule?.length);
      if (schedule) {
        const placed = ({ address, weight }: Backend) => `${address} ${weight}`;
        assert.deepEqual(found[scope].map(placed), schedule.slots.map(placed));
      } else {
        assert.ok(found[scope].every(({ weight }) => weight === undefined));
        entries += backends[scope].length;
      }
    }
    assert.deepEqual(found.ranges.sort(), (sourceRanges ?? []).map(formatCidr).sort());
    assert.deepEqual(
      new Map(found.members.map(({ address, value }) => [address, value])),
      new Map(members.map(({ address, inCluster, inLocal }) => [address, { inCluster, inLocal }])),
    );
    entries += 2 + port.frontends.length + members.length + found.ranges.length;
  }
  for (const schedule of new Map(ports.flatMap(schedulesOf).map((s) => [s.id, s])).values()) {
    const pages = pagesOf(tables, schedule);
    const stored = Buffer.concat(pages.map((page) => new Uint8Array(page.buffer)));
    const wanted = Buffer.from(tableOf(schedule).buffer);
    assert.ok(stored.subarray(0, 2 * schedule.length).equals(wanted), 'a table is wrong');
    entries += pages.length + schedule.slots.length;
  }
  assert.equal(tables.entries.size, entries, 'entries have leaked');
}
