import assert from 'node:assert/strict';
import { test } from 'node:test';
import { progressOf } from '../../src/helm/progress.ts';

const SET = {
  metadata: { uid: 'new' },
  status: { observedGeneration: 1, desiredNumberScheduled: 2 },
};
const pod = (nodeName, container, uid = 'new') => ({
  metadata: { ownerReferences: [{ uid }] },
  spec: { nodeName },
  status: { phase: 'Pending', initContainerStatuses: container && [container] },
});
const SUCCEEDED = { state: { terminated: { exitCode: 0 } } };
const REFUSED = { terminated: { exitCode: 7, message: 'no kube-proxy\n' } };

test('it is done only when the command has succeeded on every node', () => {
  assert.equal(progressOf(SET, [pod('a', SUCCEEDED), pod('b', SUCCEEDED)]).state, 'done');
  assert.deepEqual(progressOf(SET, [pod('a', SUCCEEDED), pod('b')]).lines, ['b: Pending']);
  assert.equal(progressOf(SET, [pod('a', SUCCEEDED)]).state, 'waiting');
  const unseen = { ...SET, status: { desiredNumberScheduled: 0 } };
  assert.equal(progressOf(unseen, []).state, 'waiting');
});

test('a failure is reported with its node, also while the container waits to restart', () => {
  const backingOff = { state: { waiting: { reason: 'CrashLoopBackOff' } }, lastState: REFUSED };
  assert.deepEqual(progressOf(SET, [pod('b', backingOff), pod('a', { state: REFUSED })]), {
    state: 'failed',
    lines: ['a: no kube-proxy', 'b: no kube-proxy'],
  });
});

test("an earlier attempt's pods count neither way", () => {
  const pods = [pod('a', SUCCEEDED, 'old'), pod('b', { state: REFUSED }, 'old')];
  assert.deepEqual(progressOf(SET, pods), {
    state: 'waiting',
    lines: ['nodes with no pod yet: 2'],
  });
});
