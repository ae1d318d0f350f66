// The datapath outlives its agent, and the next agent takes it as it is.
import assert from 'node:assert/strict';
import { test } from 'node:test';
import { setTimeout as sleep } from 'node:timers/promises';
import { metric, withoutLoss } from '../lab/agent.ts';
import { Lab, run } from '../lab/index.ts';

const lab = await Lab.start({ source: 'manifests' });
const [node1, node2] = lab.nodes;
const [pod, outsider, near, far] = await Promise.all([
  lab.addPod('pod', node1),
  lab.addOutsider('outsider'),
  lab.addPod('near', node1),
  lab.addPod('far', node2),
]);
const web = await lab.expose('web', { backends: [near, far] });

test('no request fails while the agent is dead after SIGKILL, or while it is replaced', async () => {
  await withoutLoss({ pod, node: node1, outsider }, web, async () => {
    await node1.holdfast.kill();
    // Long enough for the datapath to notice that the heartbeat has stopped.
    await sleep(2000);
    await node1.holdfast.start();
  });
});

test('a new agent keeps the same programs, links and maps, and writes no Service entry', async () => {
  const before = await pinnedObjects();
  await node1.holdfast.restart('SIGKILL');
  assert.deepEqual(await pinnedObjects(), before);
  assert.equal(await metric(node1, 'holdfast_table_writes_total'), 0);
});

test('a new agent applies what changed while none was running', async () => {
  const doomed = await lab.expose('doomed', { backends: [near] });
  await node1.holdfast.kill();
  await Promise.all([web.update({ backends: [far] }), doomed.delete()]);
  assert.deepEqual(await pod.survey(web.clusterIP()), ['far', 'near']);

  await node1.holdfast.start();
  assert.deepEqual(await pod.survey(web.clusterIP()), ['far']);
  assert.equal((await pod.probe(doomed.clusterIP('UDP'))).verdict, 'unreachable');
});

/** The kernel's own account of each pin. That of a link names its program. */
async function pinnedObjects() {
  const paths = (await run(['find', node1.holdfast.bpfRoot, '-mindepth', '2', '-type', 'f']))
    .trim()
    .split('\n');
  const objects = {};
  for (const path of paths) {
    const kind = /\/(map|prog|link)\w*\//.exec(path)?.[1];
    if (!kind) continue;
    const { id, prog_id } = JSON.parse(
      await run(['bpftool', '--json', kind, 'show', 'pinned', path]),
    );
    objects[path] = { id, prog_id };
  }
  assert.ok(
    Object.values(objects).some(({ prog_id }) => prog_id),
    'no link is pinned',
  );
  return objects;
}
