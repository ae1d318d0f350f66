import assert from 'node:assert/strict';
import { readFileSync, rmSync, writeFileSync } from 'node:fs';
import { test } from 'node:test';
import { eventually, Lab, TRANSPORTS, waitFor } from '../lab/index.ts';
import { health, logged } from './api/scene.ts';

const lab = await Lab.start({ source: 'manifests', nodes: 1 });
const node = lab.nodes[0]!;
const [client, server] = [await lab.addPod('client', node), await lab.addPod('server', node)];

test('a broken manifest costs no request: while running, across a restart, and with no saved copy', async () => {
  const web = await lab.expose('web', { backends: [server] });
  const file = lab.manifests.fileOf(web.objects()[0]);
  const good = readFileSync(file, 'utf8');
  const load = await client.startLoad(TRANSPORTS.map((protocol) => web.clusterIP(protocol)));
  const reported = async () => {
    await waitFor('the report', () =>
      logged(node, /Broken manifest.*service\.default\.web\.yaml:2: /),
    );
    await load.advance(40);
  };

  writeFileSync(file, `${good.split('\n')[0]}\n\tkind: Service\n`);
  await reported();
  await node.holdfast.restart();
  await reported();
  await lab.expose('other', { backends: [server] });

  await node.holdfast.stop();
  rmSync(node.holdfast.stateDir, { recursive: true });
  node.holdfast.launch();
  await reported();
  await eventually(async () =>
    assert.match((await health(node)).readyz.problems.join(), /web\.yaml:2: /),
  );
  writeFileSync(file, good);
  await node.holdfast.ready();
  assert.deepEqual((await load.stop()).failures, []);
});
