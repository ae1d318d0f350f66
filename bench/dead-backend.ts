import { Lab } from '../test/lab/index.ts';
import { CONTENDERS } from './contenders.ts';
import type { Measure } from './measure.ts';

const BATCHES = 6;
const BATCH = 25;
const TIMEOUT_MS = 1800;

/** One of three backends dies while the API server is down, so no proxy is told. */
export const deadBackend: Measure = async ({ among, record }) => {
  const lab = await Lab.start({ nodes: 0, proxy: 'none' });
  const node = await lab.addNode();
  const client = await lab.addPod('client', node);
  const [dead, ...living] = [
    await lab.addPod('a', node),
    await lab.addPod('b', node),
    await lab.addPod('c', node),
  ];
  const backends = [dead, ...living];
  const annotations = { 'holdfast.io/skip-dead-backends': 'true' };
  const services = {
    'by default': await lab.expose('plain', { backends }),
    'with skipping asked for': await lab.expose('skipping', { backends, annotations }),
  };

  for (const contender of among('iptables', 'nftables', 'holdfast')) {
    await lab.useProxy(CONTENDERS[contender].proxy);
    await lab.synced();
    await lab.controlPlane.stopServer();
    await dead.nft(
      'table inet dead { chain input { type filter hook input priority 0; meta l4proto { tcp, udp } drop; }; }',
    );
    const cases = Object.entries(services).flatMap(([label, service]) =>
      (['TCP', 'UDP'] as const).map(async (protocol) => {
        let failed = 0;
        for (let batch = 0; batch < BATCHES; batch++) {
          const probes = Array.from({ length: BATCH }, () =>
            client.probe(service.clusterIP(protocol), { timeoutMs: TIMEOUT_MS }),
          );
          failed += (await Promise.all(probes)).filter(
            ({ verdict }) => verdict !== 'answered',
          ).length;
        }
        return {
          row: `${protocol}, ${label}: failed, %`,
          share: (100 * failed) / (BATCHES * BATCH),
        };
      }),
    );
    for (const { row, share } of await Promise.all(cases)) record(row, contender, share);
    await dead.nft('delete table inet dead');
    await lab.controlPlane.startServer();
  }
  await lab.stop();
};
