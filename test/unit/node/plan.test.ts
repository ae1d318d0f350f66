import assert from 'node:assert/strict';
import { test } from 'node:test';
import fc from 'fast-check';
import { ClusterStore } from '../../../src/kube/store.ts';
import { planNode, portClaim, targetMode } from '../../../src/node/plan.ts';
import { WantedState } from '../../../src/node/wanted.ts';
import { KUBE_PROXY, SERVING, STANDING, WANTED } from './fixtures.ts';

const { serving, starting, restarting, gone, hidden, unreadable } = KUBE_PROXY;
const OFF = { mode: 'off' };
const DETACHED = {
  hasHooks: false,
  isAttached: false,
  hasStandInRoutes: false,
  hasServingNote: false,
};
const CLEAR = { ...DETACHED, table: 'absent', keeper: 'absent', mayHaveAcceptRules: false };
const FRESH = { ...CLEAR, mode: undefined, isDescribed: false, isTuned: false };
const ADOPTED = { mode: undefined, isAdopted: true, isAttached: false, table: 'outdated' };
const UNHOOKABLE = { ...DETACHED, table: 'absent', backingOff: new Set(['attach']) };
const running = (...steps) => ({ running: new Set(steps) });

/** The situation, what is wanted, what is observed, and the steps but for the standing ones. */
const ROWS = [
  ['a settled node', {}, {}, []],
  ['a fresh node before its first sync', { mode: undefined }, FRESH, []],
  ['the same, with its ports open', { mode: undefined }, { ...FRESH, ports: 'all' }, []],
  ['a fresh node', {}, FRESH, ['tune-kernel', 'start-keeper', 'attach']],
  ['a node that leaves shadow mode', {}, { ...DETACHED, table: 'absent' }, ['attach']],
  ['a fresh node with its hooks', {}, { mode: undefined, table: 'absent' }, ['write-table']],
  [
    'a node that cannot be hooked',
    {},
    { ...UNHOOKABLE, isDescribed: false },
    ['describe', 'attach'],
  ],
  ['the same, described', {}, UNHOOKABLE, ['write-table', 'attach']],
  ['a fresh node with its table', {}, { ...DETACHED, mode: undefined }, ['attach']],
  ['adopted pins, with the API server down', { mode: undefined }, ADOPTED, ['attach']],
  [
    'the same, once attached',
    { mode: undefined },
    { ...ADOPTED, isAttached: true },
    ['write-table'],
  ],
  [
    'a new device while the table cannot be written',
    {},
    { table: 'outdated', isDescribed: false },
    ['write-table', 'attach'],
  ],
  ['to netfilter NAT, with no table yet', {}, { nat: 'bpf', table: 'empty' }, ['write-table']],
  ['to netfilter NAT, with the table', {}, { nat: 'bpf' }, ['switch-nat']],
  ['to BPF NAT, still tagging', { nat: 'bpf' }, {}, ['switch-nat']],
  ['to BPF NAT, no longer tagging', { nat: 'bpf' }, { nat: 'bpf' }, ['empty-table']],
  ['a dead keeper', {}, { keeper: 'absent' }, ['start-keeper']],

  ['kube-proxy has gone', {}, { kubeProxy: gone }, ['take-over']],
  ['kube-proxy has gone, and the agent is not ready', {}, { kubeProxy: gone, isReady: false }, []],
  ['kube-proxy has gone, under --take-over=off', { takeOver: false }, { kubeProxy: gone }, []],
  ['kube-proxy has gone, and the node is to leave', OFF, { kubeProxy: gone }, []],
  ['kube-proxy is restarting', {}, { kubeProxy: restarting }, []],
  [
    'kube-proxy runs, with its listeners off or on another API port',
    {},
    { kubeProxy: serving },
    [],
  ],
  ['kube-proxy may be running', {}, { kubeProxy: hidden }, []],

  ['off, with kube-proxy serving', OFF, { kubeProxy: serving }, ['hand-back']],
  [
    'off, with a kube-proxy that served once and has no rules now',
    OFF,
    { kubeProxy: starting },
    [],
  ],
  ["off, with kube-proxy's rules unreadable", OFF, { kubeProxy: unreadable }, []],
  ['off, before a fresh look for kube-proxy', OFF, { kubeProxy: undefined }, []],
  ['off, with a probe on its way', OFF, { kubeProxy: serving, ...running('probe') }, []],
  [
    'off, while the table is being written',
    OFF,
    { kubeProxy: serving, ...running('write-table') },
    [],
  ],
  ['off, handed back', OFF, { kubeProxy: serving, handBack: 'finished' }, ['detach']],
  [
    'off, after a hand-back that failed once',
    OFF,
    { ...DETACHED, kubeProxy: { ...serving, hasKeepNat: true } },
    ['remove-table', 'remove-keep-nat', 'remove-accept-rules'],
  ],
  [
    'off, with only the keeper left',
    OFF,
    { ...CLEAR, keeper: 'holding', kubeProxy: serving },
    ['stop-keeper'],
  ],
  ['off, with nothing left', OFF, { ...CLEAR, kubeProxy: serving }, ['enter-mode']],
  [
    'a hand-back that was killed and called off',
    {},
    { ...ADOPTED, handBack: 'unfinished', kubeProxy: serving },
    ['hand-back'],
  ],
  [
    'the same, with no rules to hand back to',
    {},
    { ...ADOPTED, handBack: 'unfinished' },
    ['attach'],
  ],
  [
    'called off, once the hand-back has ended',
    {},
    { isAttached: false, handBack: 'finished' },
    ['attach'],
  ],
  [
    'a saved table that is loaded in shadow mode',
    { mode: 'shadow' },
    { ...CLEAR, mode: 'shadow', table: 'outdated', kubeProxy: serving },
    ['remove-table'],
  ],
];

for (const [name, wanted, observed, expected] of ROWS) {
  test(`the plan for ${name}`, () => {
    const steps = planNode({ ...WANTED, ...wanted }, { ...SERVING, ...observed });
    assert.deepEqual(
      steps.filter((step) => !STANDING.includes(step)),
      expected,
    );
  });
}

test('no probe is sent during a hand-back', () => {
  for (const handBack of ['none', 'unfinished', 'finished']) {
    const steps = planNode({ ...WANTED, ...OFF }, { ...SERVING, kubeProxy: serving, handBack });
    assert.ok(!steps.includes('probe'), handBack);
  }
});

test('in any mode, a node with neither kube-proxy nor its rules is served', () => {
  const target = (mode, observed) => targetMode({ ...WANTED, mode }, { ...SERVING, ...observed });
  assert.equal(target('shadow', FRESH), 'active');
  assert.equal(target('shadow', { ...CLEAR, mode: 'shadow' }), 'active');
  for (const kubeProxy of [starting, gone, unreadable, { ...KUBE_PROXY.never, absentMs: 0 }])
    assert.equal(target('shadow', { ...FRESH, kubeProxy }), 'shadow');
  assert.equal(target('off', FRESH), 'active');
  assert.equal(target('off', { ...FRESH, kubeProxy: undefined }), undefined);
  assert.equal(target('off', { ...CLEAR, mode: 'off' }), 'active');
  assert.equal(target('off', { ...CLEAR, mode: 'off', kubeProxy: gone }), 'off');
});

test("the metrics port is left free only while kube-proxy's rules call for it", () => {
  const claim = (wanted, observed) =>
    portClaim({ ...WANTED, ...wanted }, { ...SERVING, ...observed });
  assert.equal(claim({}, { kubeProxy: serving }), 'all');
  assert.equal(claim({}, { kubeProxy: hidden }), 'health');
  assert.equal(claim(OFF, {}), 'all');
  assert.equal(claim(OFF, { kubeProxy: gone }), 'health');
  assert.equal(claim(OFF, OFF), 'own');
});

test('no label, however spelt, takes the only proxy off a node', () => {
  const modes = fc.constantFrom('active', 'shadow', 'off');
  const labels = fc.option(fc.oneof(modes, fc.string()), { nil: undefined });
  const property = fc.property(labels, modes, modes, (label, defaultMode, current) => {
    const store = Object.create(new ClusterStore(), { node: { value: { mode: label } } });
    const wanted = new WantedState({ defaultMode, takeOver: true }, store, 'netfilter');
    wanted.update(current);
    const isMisspelt = label !== undefined && !['active', 'shadow', 'off'].includes(label);
    assert.equal(wanted.mode, isMisspelt ? current : (label ?? defaultMode));
    assert.equal(wanted.labelProblem !== undefined, isMisspelt);
    const asked = { ...WANTED, mode: wanted.mode };
    assert.equal(targetMode(asked, SERVING), 'active');
    assert.equal(targetMode(asked, { ...SERVING, kubeProxy: serving }), wanted.mode);
  });
  fc.assert(property, { seed: 1 });
});
