// The reflector and the audit against a scripted server, in simulated time.
import assert from 'node:assert/strict';
import { test } from 'node:test';
import fc from 'fast-check';
import { auditForever } from '../../../src/kube/api/audit.ts';
import {
  ConnectError,
  ConnectionLost,
  DecodeError,
  StatusError,
} from '../../../src/kube/api/errors.ts';
import { CollectionWriter } from '../../../src/kube/api/store-writer.ts';
import { auditPeriodMs, scaleOf } from '../../../src/kube/api/intervals.ts';
import { Reflector } from '../../../src/kube/api/reflector.ts';
import type {
  ListFrom,
  ListWatch,
  WatchEvent,
  WatchOptions,
} from '../../../src/kube/api/resource-api.ts';
import { trimService } from '../../../src/kube/trim/service.ts';
import { rawService, sourceParts } from './fixtures.ts';
import { ManualClock } from './manual-clock.ts';

type Verb = 'list' | 'watch' | 'probe';

/** One resource of an API server: a history of events, and ways to misbehave. */
class ScriptedApi implements ListWatch {
  readonly clock = new ManualClock();
  readonly calls: { verb: Verb; detail: unknown; at: number }[] = [];
  readonly failNext: Record<Verb, Error[]> = { list: [], watch: [], probe: [] };
  history: WatchEvent[] = [];
  down: Error | undefined;
  compactedTo = 0;
  #watcher: { after: number; send(event: WatchEvent): void; end(error?: Error): void } | undefined;

  get objects() {
    const objects = new Map<string, ReturnType<typeof rawService>>();
    for (const { type, object } of this.history) {
      const service = object as ReturnType<typeof rawService>;
      if (type === 'DELETED') objects.delete(service.metadata.name);
      else objects.set(service.metadata.name, service);
    }
    return [...objects.values()];
  }

  write(type: WatchEvent['type'], object: object, { lost = false, lateMs = 0 } = {}) {
    const event = { type, object, version: String(this.history.length + 1) };
    this.history.push(event);
    const watcher = this.#watcher;
    if (!watcher || lost || this.history.length <= watcher.after) return;
    if (lateMs > 0) this.clock.after(lateMs, () => watcher.send(event));
    else watcher.send(event);
  }

  interrupt(error?: Error) {
    this.#watcher?.end(error);
  }

  async list(source: ListFrom, onItem: (raw: unknown) => void) {
    this.objects.slice(0, 1).forEach(onItem);
    this.#begin('list', source);
    this.objects.slice(1).forEach(onItem);
    return String(this.history.length);
  }

  async latestVersion() {
    this.#begin('probe', undefined);
    return String(this.history.length);
  }

  async watch({ version, seconds, onOpen, onEvent: send }: WatchOptions, signal: AbortSignal) {
    this.#begin('watch', version);
    if (Number(version) < this.compactedTo) throw new StatusError(410, {});
    onOpen?.({ usable: true });
    this.history.slice(Number(version)).forEach(send);
    await new Promise<void>((resolve, reject) => {
      const end = (error?: Error) => {
        cancel();
        if (this.#watcher?.end === end) this.#watcher = undefined;
        if (error) reject(error);
        else resolve();
      };
      const cancel = this.clock.after(1000 * seconds, () => {
        const latest = Math.max(Number(version), this.history.length);
        send({ type: 'BOOKMARK', object: {}, version: String(latest) });
        end();
      });
      signal.addEventListener('abort', () => end(new Error('aborted')));
      this.#watcher = { after: Number(version), send, end };
    });
  }

  #begin(verb: Verb, detail: unknown) {
    this.calls.push({ verb, detail, at: this.clock.now() });
    const error = this.down ?? this.failNext[verb].shift();
    if (error) throw error;
  }
}

async function start(...names: string[]) {
  const api = new ScriptedApi();
  const { clock } = api;
  for (const name of names) api.write('ADDED', rawService(name));
  const parts = sourceParts();
  const writer = new CollectionWriter(parts.store.services, trimService, parts.log);
  const reflector = new Reflector(api, writer, clock);
  const { signal } = new AbortController();
  const repaired: string[] = [];
  const onResult = (wrong: readonly string[]) => repaired.push(...wrong);
  const audit = () =>
    void auditForever(
      { api, writer, reflector, clock, scale: () => scaleOf(1, 750), onResult },
      signal,
    );
  const run = async () => {
    void reflector.run(signal);
    await clock.advance(5000);
    api.calls.length = 0;
  };
  const calls = () => api.calls.map(({ verb, detail }) => (detail ? [verb, detail] : [verb]));
  return { ...parts, api, clock, reflector, repaired, audit, run, calls };
}

async function started(...names: string[]) {
  const world = await start(...names);
  await world.run();
  return world;
}

const REFUSED = new ConnectError('connection refused');
const TOO_LARGE = new StatusError(504, {
  details: { causes: [{ reason: 'ResourceVersionTooLarge' }] },
});

test('events apply, an ignorable object is a deletion, and a clean end resumes the watch', async () => {
  const { api, clock, names, calls, reflector } = await started('a', 'b');
  api.write('ADDED', rawService('c'));
  api.write('DELETED', rawService('a'));
  api.write('MODIFIED', rawService('b', { type: 'ExternalName' }));
  assert.deepEqual(names(), ['c']);
  api.interrupt();
  await clock.advance(590_000);
  assert.deepEqual(calls(), [['watch', '5']]);
  assert.equal(reflector.currentAt, 0, 'only storage can confirm the data');
});

test('a bad object is reported once, keeps its last form and leaves the others alone', async () => {
  const { api, clock, names, logged, reflector } = await started('a');
  api.write('MODIFIED', rawService('a', { clusterIP: 7 }));
  api.write('ADDED', rawService('b'));
  reflector.relist();
  await clock.advance(0);
  assert.deepEqual(names(), ['a', 'b']);
  assert.equal(logged(/default\/a.*spec\.clusterIP must be a string/).length, 1);
});

test('an expired watch relists, falling back to the latest state, and deletes what is gone', async () => {
  const { api, clock, names, calls } = await started('a', 'b');
  api.write('DELETED', rawService('b'), { lost: true });
  api.failNext.list.push(TOO_LARGE, new StatusError(410, {}));
  api.interrupt(new StatusError(410, {}));
  await clock.advance(12_000);
  assert.deepEqual(calls(), [
    ['list', { from: 'not-older-than', version: '2' }],
    ['list', { from: 'latest', paged: true }],
    ['list', { from: 'latest', paged: false }],
    ['watch', '3'],
  ]);
  assert.deepEqual(names(), ['a']);
});

test('a list that breaks off publishes nothing', async () => {
  const { api, clock, names, reflector, run } = await start('a', 'b');
  api.down = REFUSED;
  await run();
  assert.deepEqual([names(), reflector.currentAt], [[], undefined]);
  api.down = undefined;
  await clock.advance(2000);
  assert.deepEqual(names(), ['a', 'b']);
});

test('an hour’s outage is retried with jitter throughout, and ends without a list', async () => {
  const { api, clock, names, calls, reflector } = await started('a');
  api.down = REFUSED;
  api.interrupt(REFUSED);
  api.write('ADDED', rawService('b'), { lost: true });
  await clock.advance(3_600_000);
  const gaps = api.calls.map(({ at }, index) => at - (api.calls[index - 1]?.at ?? 0)).slice(10);
  assert.ok(gaps.length > 1800 && gaps.every((gap) => gap >= 1000 && gap <= 2000));
  assert.ok(new Set(gaps.map(Math.round)).size > 100);
  assert.deepEqual([reflector.currentAt, reflector.failure], [0, 'connection refused']);

  api.down = undefined;
  api.calls.length = 0;
  await clock.advance(3000);
  assert.deepEqual(calls().slice(0, 2), [['probe'], ['watch', '1']]);
  assert.deepEqual([names(), reflector.failure], [['a', 'b'], undefined]);
});

test('429 waits as long as it is told, then resumes from the same version', async () => {
  const { api, clock, calls } = await started('a');
  api.interrupt(new StatusError(429, {}, '4'));
  await clock.advance(4000);
  assert.deepEqual(calls(), []);
  await clock.advance(4000);
  assert.deepEqual(calls()[0], ['watch', '1']);
});

test('whatever the server answers with, it is asked as seldom as client-go asks', async () => {
  const answers = [
    new DecodeError('junk'),
    ...[401, 403, 410, 429, 500, 503].map((code) => new StatusError(code, {})),
  ];
  const faults = [
    ...[undefined, ...answers].map((error) => ['watch', error] as const),
    ...[new ConnectionLost('cut off'), ...answers].map((error) => ['list', error] as const),
  ];
  for (const [verb, error] of faults) {
    const { api, clock, audit, run } = await start('a');
    const times: number[] = [];
    api[verb] = (() => {
      times.push(clock.now());
      return error ? Promise.reject(error) : Promise.resolve();
    }) as never;
    audit();
    await run();
    await clock.advance(660_000);
    // client-go settles at one attempt every 30 to 60 s.
    const attempts = times.filter((at) => at > 65_000).length;
    const lists = api.calls.filter((call) => call.verb === 'list' && call.at > 65_000).length;
    assert.ok(
      attempts >= 10 && attempts <= 20 && lists <= 20,
      `${verb} ${error}: ${attempts}, ${lists}`,
    );
  }
});

test('a watch is replaced only once the new one is open, and no event applies twice', async () => {
  const { api, clock, store, reflector } = await started('a');
  const ports: unknown[] = [];
  store.on('service', (key) => ports.push(store.services.get(key)?.ports[0]?.port));
  const write = (port: number) => api.write('MODIFIED', rawService('a', { ports: [{ port }] }));
  const watch = api.watch.bind(api);
  api.watch = async (options, signal) => {
    write(ports.length + 1);
    write(ports.length + 1);
    return watch(options, signal);
  };
  api.failNext.watch.push(new StatusError(429, {}));
  reflector.renewWatch();
  await clock.advance(0);
  assert.equal(reflector.watching, true);
  await clock.advance(3000);
  write(5);
  assert.deepEqual([ports, reflector.failure], [[1, 2, 3, 4, 5], undefined]);
});

test('a storage restored to an older state is noticed, and its lower versions are accepted', async () => {
  const { api, clock, names } = await started('a', 'b', 'c');
  api.history.length = 1;
  api.interrupt(REFUSED);
  await clock.advance(100);
  api.write('ADDED', rawService('d'));
  assert.deepEqual(names(), ['a', 'd']);
});

test('a restored storage whose versions have overtaken ours is found by an early audit', async () => {
  const { api, clock, names, audit, run } = await start('a', 'b');
  audit();
  await run();
  api.interrupt(REFUSED);
  api.history.length = 1;
  for (const name of ['c', 'd']) api.write('ADDED', rawService(name));
  await clock.advance(2400);
  assert.deepEqual(names(), ['a', 'c', 'd']);
});

test('the audit repairs lost events, and does not take late ones for lost', async () => {
  const { api, clock, names, repaired, audit, run } = await start('a', 'b');
  audit();
  await run();
  for (let port = 1; port < 100; port++) {
    api.write('MODIFIED', rawService('a', { ports: [{ port }] }), { lateMs: 500 });
    await clock.advance(500);
  }
  assert.ok(api.calls.some(({ verb }) => verb === 'list'));
  assert.deepEqual(repaired, []);

  api.write('DELETED', rawService('b'), { lost: true });
  api.write('ADDED', rawService('c'), { lost: true });
  await clock.advance(46_000);
  assert.deepEqual(names(), ['a', 'c']);
  assert.deepEqual(repaired.sort(), ['default/b', 'default/c']);
});

test('after any run of faults the store comes to equal the server', async () => {
  const name = fc.constantFrom('a', 'b', 'c');
  const error = fc.constantFrom(
    REFUSED,
    TOO_LARGE,
    new DecodeError('junk'),
    ...[403, 410, 429, 500].map((code) => new StatusError(code, {})),
  );
  const action = fc.oneof(
    fc
      .tuple(
        fc.constantFrom('MODIFIED', 'DELETED'),
        name,
        fc.integer({ min: 1, max: 3 }),
        fc.boolean(),
      )
      .map(
        ([type, name, port, lost]) =>
          (api: ScriptedApi) =>
            api.write(type, rawService(name, { ports: [{ port }] }), { lost }),
      ),
    error.map((error) => (api: ScriptedApi) => api.interrupt(error)),
    fc.tuple(fc.constantFrom('list', 'watch', 'probe'), error).map(
      ([verb, error]) =>
        (api: ScriptedApi) =>
          api.failNext[verb].push(error),
    ),
    fc.nat(20_000).map((ms) => (api: ScriptedApi) => api.clock.advance(ms)),
    fc.constant((api: ScriptedApi) => (api.compactedTo = api.history.length)),
    fc.nat(3).map((length) => (api: ScriptedApi) => {
      api.interrupt(REFUSED);
      api.history = api.history.slice(0, length);
      api.compactedTo = 0;
    }),
  );
  await fc.assert(
    fc.asyncProperty(fc.array(action, { maxLength: 30, size: 'max' }), async (actions) => {
      const { api, clock, store, audit, run } = await start('a');
      audit();
      await run();
      for (const act of actions) await act(api);
      await clock.advance(3_600_000);
      assert.deepEqual(
        [...store.services.values()].map(({ key, ports }) => `${key}:${ports[0]?.port}`).sort(),
        api.objects
          .map(({ metadata, spec }) => `default/${metadata.name}:${spec.ports[0]?.port}`)
          .sort(),
      );
    }),
    { seed: 1, numRuns: 100 },
  );
});

test('the load of a whole cluster has a ceiling', () => {
  fc.assert(
    fc.property(fc.integer({ min: 1, max: 5000 }), fc.nat(100_000), (nodes, objects) => {
      const scale = scaleOf(nodes);
      const auditMs = auditPeriodMs(scale, objects);
      assert.ok(nodes / (scale.checkPeriodMs / 1000) <= 25.1);
      assert.ok((nodes * objects) / (auditMs / 1000) <= 10_001);
      assert.ok(60_000 * (2 / scale.checkPeriodMs + 3 / auditMs) <= 5.5);
    }),
    { seed: 1 },
  );
});
