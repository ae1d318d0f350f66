// The planner drives a model of a node whose steps fail, and whose agent is killed, at any write.
import assert from 'node:assert/strict';
import { test } from 'node:test';
import fc from 'fast-check';
import { BACKGROUND_STEPS, planNode } from '../../../src/node/plan.ts';
import { KUBE_PROXY, STANDING, WANTED } from './fixtures.ts';

/** All of this outlives the agent, but for kube-proxy's part, which is not Holdfast's. */
const BARE = {
  hooks: 'none',
  tags: false,
  servingNote: false,
  handBackNote: false,
  interimEntries: false,
  routes: false,
  table: 'absent',
  keeper: false,
  acceptRules: false,
  keepNat: false,
};

class Model {
  kernel = { ...BARE };
  kubeProxy = 'serving';
  wanted = { ...WANTED };
  /** The steps in the background, each with the writes that it has yet to make. */
  running = new Map();
  /** Whether the hooks that are there have ever had a way to translate. */
  hasTranslated = false;

  constructor() {
    this.start('netfilter');
  }

  start(nat) {
    const { hooks, tags, servingNote, handBackNote, table } = this.kernel;
    this.running.clear();
    this.wanted.nat = nat;
    this.agent = {
      mode: undefined,
      isAdopted: servingNote,
      isAttached: false,
      isDescribed: false,
      handBack: handBackNote ? 'unfinished' : 'none',
      nat: hooks === 'none' ? nat : tags ? 'netfilter' : 'bpf',
      table: table === 'absent' ? 'absent' : 'outdated',
      hasKeeper: false,
      mayHaveLeftovers: true,
      mayHaveAcceptRules: true,
      isTuned: false,
    };
  }

  plan() {
    const { kernel, agent } = this;
    const steps = planNode(this.wanted, {
      ...agent,
      hasHooks: kernel.hooks !== 'none',
      hasStandInRoutes: agent.isDescribed && kernel.routes,
      hasServingNote: kernel.servingNote,
      keeper: !kernel.keeper ? 'absent' : agent.hasKeeper ? 'holding' : 'present',
      kubeProxy: { ...KUBE_PROXY[this.kubeProxy], hasKeepNat: kernel.keepNat },
      needsAcceptRules: !kernel.acceptRules,
      isReady: agent.isAttached,
      ports: undefined,
      running: new Set(this.running.keys()),
      backingOff: new Set(),
    });
    return steps.filter((step) => !STANDING.includes(step) && !this.running.has(step));
  }

  /** Each is a change to the kernel and one to the agent's memory, in the order of the real step. */
  writesOf(step) {
    const { kernel, agent, wanted } = this;
    const hasRules = KUBE_PROXY[this.kubeProxy].families.length > 0;
    const tags = agent.nat === 'netfilter';
    const writes = {
      describe: [[{}, { isDescribed: true }]],
      'tune-kernel': [[{}, { isTuned: true }]],
      'start-keeper': [[{ keeper: true }], [{}, { hasKeeper: true }]],
      'write-table': [[{}, { table: 'outdated' }], [{ table: 'full' }], [{}, { table: 'current' }]],
      'switch-nat': [[{}, { nat: wanted.nat, isDescribed: false }]],
      attach: [
        [{ servingNote: true }, { handBack: agent.handBack.replace(/^finished/, 'none') }],
        [{ routes: true }, { isDescribed: false }],
        [{ hooks: 'serving', tags }],
        [{}, { isAttached: true, isDescribed: true }],
      ],
      'empty-table': [[{ table: 'empty' }], [{}, { table: 'empty' }]],
      'write-accept-rules': [[{}, { mayHaveAcceptRules: true }], [{ acceptRules: true }]],
      'take-over': [[{ keepNat: kernel.keepNat || hasRules }], [{}, { mayHaveLeftovers: false }]],
      'hand-back': [
        [{}, { isAttached: false, handBack: 'unfinished' }],
        [{ handBackNote: true }],
        [{ interimEntries: true }],
        [{ hooks: 'bypassed' }],
        [{ interimEntries: false }],
        [{ handBackNote: false }],
        [{}, { handBack: 'finished' }],
      ],
      detach: [
        [{ servingNote: false }, { isAttached: false, isDescribed: false }],
        [{ hooks: 'none' }],
        [{ routes: false }],
        [{}, { handBack: 'none' }],
      ],
      'remove-table': [
        [{}, { table: 'outdated' }],
        [{ table: 'absent' }],
        [{}, { table: 'absent' }],
      ],
      'stop-keeper': [[{ keeper: false }, { hasKeeper: false }]],
      'remove-keep-nat': [[{ keepNat: false }]],
      'remove-accept-rules': [[{ acceptRules: false }], [{}, { mayHaveAcceptRules: false }]],
      'enter-mode': [[{}, { mode: agent.isAttached ? 'active' : wanted.mode }]],
    };
    return writes[step];
  }

  /** Takes the plan's first step. Of its writes, only the first `count` succeed. */
  step(count = Infinity) {
    const [step] = this.plan();
    if (!step) return false;
    this.checkMayBegin(step);
    const writes = this.writesOf(step).slice(0, count);
    if (step === 'take-over' && count > 0) this.kubeProxy = 'never';
    if (BACKGROUND_STEPS.includes(step)) this.running.set(step, [...writes]);
    else for (const write of writes) this.write(write);
    return true;
  }

  /** Lets one of the steps in the background make its next write. */
  advance(nth) {
    const [step, writes] = [...this.running][nth % this.running.size] ?? [];
    if (!step) return false;
    if (writes.length > 0) this.write(writes.shift());
    else this.running.delete(step);
    return true;
  }

  write([kernel, agent]) {
    Object.assign(this.kernel, kernel);
    Object.assign(this.agent, agent);
    const { hooks, tags, table } = this.kernel;
    const translates = !tags || table === 'full';
    if (hooks === 'serving') assert.ok(translates || !this.hasTranslated, 'tags have no table');
    this.hasTranslated = hooks === 'serving' && translates;
  }

  checkMayBegin(step) {
    const { runs, families } = KUBE_PROXY[this.kubeProxy];
    if (step === 'write-table') assert.equal(this.kernel.hooks, 'serving');
    if (step === 'take-over') assert.equal(runs, 'no');
    if (step === 'hand-back') assert.notEqual(families.length, 0);
    if (step === 'detach') assert.notEqual(this.kernel.hooks, 'serving');
    if (step === 'remove-keep-nat') assert.equal(this.kubeProxy, 'serving');
  }
}

const event = fc.oneof(
  { weight: 12, arbitrary: fc.constant(['step']) },
  { weight: 10, arbitrary: fc.tuple(fc.constant('advance'), fc.nat(3)) },
  { weight: 3, arbitrary: fc.tuple(fc.constant('step'), fc.nat(6)) },
  {
    weight: 1,
    arbitrary: fc.tuple(fc.constant('kill'), fc.nat(6), fc.constantFrom('bpf', 'netfilter')),
  },
  {
    weight: 2,
    arbitrary: fc.tuple(fc.constant('label'), fc.constantFrom('active', 'active', 'shadow', 'off')),
  },
  {
    weight: 1,
    arbitrary: fc.tuple(
      fc.constant('kube-proxy'),
      fc.constantFrom('serving', ...Object.keys(KUBE_PROXY)),
    ),
  },
);

test('whatever fails or is killed, the node reaches the wanted state with nothing left over', () => {
  const seen = new Set();
  const property = fc.property(
    fc.array(event, { minLength: 20, maxLength: 150, size: 'max' }),
    (events) => {
      const node = new Model();
      for (const [kind, value, nat] of events) {
        if (kind === 'label') node.wanted.mode = value;
        else if (kind === 'kube-proxy') node.kubeProxy = value;
        else if (kind === 'advance') node.advance(value);
        else {
          if (value !== undefined) seen.add(node.plan()[0]);
          node.step(value);
        }
        if (kind === 'kill') node.start(nat);
      }

      node.kubeProxy = 'serving';
      for (let turns = 0; node.advance(0) || node.step(); turns++)
        assert.ok(turns < 100, 'it never settles');
      const { mode, nat } = node.wanted;
      assert.equal(node.agent.mode, mode);
      if (mode !== 'active') return assert.deepEqual({ ...node.kernel, tags: false }, BARE);
      const { table, keepNat, ...rest } = node.kernel;
      assert.deepEqual(
        { ...rest, keepNat, table },
        {
          ...BARE,
          ...{ hooks: 'serving', tags: nat === 'netfilter', servingNote: true, routes: true },
          ...{ keeper: true, acceptRules: true, keepNat },
          table: nat === 'netfilter' ? 'full' : table.replace('full', 'empty'),
        },
      );
    },
  );
  fc.assert(property, { seed: 20, numRuns: 1000 });
  for (const step of ['attach', 'hand-back', 'detach', 'remove-table', 'take-over', 'empty-table'])
    assert.ok(seen.has(step), `${step} never failed`);
});
