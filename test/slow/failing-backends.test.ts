// A backend that fails while the API server is down costs no TCP connection, in either NAT mode.
import assert from 'node:assert/strict';
import { after, before, describe, test } from 'node:test';
import { FAMILIES } from '../lab/addresses.ts';
import { using, whileFiltering } from '../lab/balancing.ts';
import { Lab } from '../lab/index.ts';

const CONNECTIONS = 1000;
const SKIPPING = { annotations: { 'holdfast.io/skip-dead-backends': 'true' } };
const DROP = 'tcp dport 8080 drop';
const REFUSE = 'tcp dport 8080 reject with tcp reset';

const lab = await Lab.start();
const [node1, node2] = lab.nodes;
const [pod, alive, failing, outsider] = await Promise.all([
  lab.addPod('client', node1, { serve: false }),
  lab.addPod('alive', node2),
  lab.addPod('failing', node2),
  lab.addOutsider('outsider'),
]);
const backends = [alive, failing];
const plain = await lab.expose('plain', { backends });
const skipping = await lab.expose('skipping', { backends, ...SKIPPING });
const maglev = await lab.expose('maglev', { backends, ...using('maglev') });

/** What became of `count` connections on each of these ways, in each family. */
async function outcomes(ways, count) {
  const surveys = FAMILIES.flatMap((family) =>
    ways.map(([client, target]) => client.survey(target(family), count)),
  );
  return [...new Set((await Promise.all(surveys)).flat())].sort();
}

function fromPodAndOutside(service) {
  const ways = [
    [pod, (family) => service.clusterIP('TCP', family)],
    [outsider, (family) => service.nodePort(node1, 'TCP', family)],
  ];
  return outcomes(ways, CONNECTIONS / ways.length / FAMILIES.length);
}

const fromNode = (service) => outcomes([[node1, (family) => service.clusterIP('TCP', family)]], 24);

/** As a CNI's node answers for a pod that has gone. */
async function whileUnreachable(work) {
  const routes = (verb) =>
    FAMILIES.map((family) => `route ${verb} unreachable ${failing.address[family]} table 7`);
  const rules = (verb) =>
    Promise.all(
      ['-4', '-6'].map((family) => node2.run(['ip', family, 'rule', verb, 'table', '7'])),
    );
  await node2.ip(...routes('add'));
  await rules('add');
  try {
    return await work();
  } finally {
    await rules('delete');
    await node2.ip(...routes('delete'));
  }
}

for (const nat of ['bpf', 'netfilter']) {
  describe(`under ${nat} NAT`, () => {
    before(async () => {
      await lab.useProxy('holdfast', [`--nat=${nat}`]);
      await lab.synced();
      assert.deepEqual(await fromNode(maglev), ['alive', 'failing']);
      await lab.controlPlane.stopServer();
    });
    after(() => lab.controlPlane.startServer());

    test('a silent backend', async () => {
      await whileFiltering([failing], DROP, async () => {
        assert.deepEqual(await fromPodAndOutside(plain), ['alive']);
        assert.deepEqual(await fromNode(maglev), ['alive']);
      });
    });

    test('an unreachable backend', async () => {
      await whileUnreachable(async () => {
        assert.deepEqual(await fromNode(maglev), ['alive']);
        assert.deepEqual(await fromPodAndOutside(plain), ['alive']);
      });
    });

    test('a refusing backend, where the Service asks for that', async () => {
      await whileFiltering([failing], REFUSE, async () => {
        assert.deepEqual(await fromNode(skipping), ['alive']);
        assert.deepEqual(await fromPodAndOutside(skipping), ['alive']);
        assert.deepEqual(await pod.survey(plain.clusterIP()), ['alive', 'refused']);
      });
    });

    test('when every backend refuses, the client is told in the end', async () => {
      const patient = { timeoutMs: 20_000 };
      const surveys = () =>
        Promise.all([pod, node1].map((client) => client.survey(skipping.clusterIP(), 4, patient)));
      const verdicts = await whileFiltering(backends, REFUSE, surveys);
      assert.deepEqual(verdicts, [['refused'], ['refused']]);
    });
  });
}
