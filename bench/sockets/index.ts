import { Lab, tcp } from '../../test/lab/index.ts';
import { CONTENDERS } from '../contenders.ts';
import { type Measure, turns } from '../measure.ts';
import { bestTime, PEER_PORT, serve } from './peer.ts';

const BLOCK_BITS = 8 * 2 ** 16;

export const sockets: Measure = async (session) => {
  for (const network of session.networks) {
    const lab = await Lab.start({ nodes: 0, proxy: 'none', network });
    const [node, peer] = [await lab.addNode(), await lab.addNode()];
    const pod = await lab.addPod('client', node, { serve: false });
    const backend = await lab.addPod('backend', peer, { serve: false });
    const outsider = await lab.addOutsider('outsider');
    await serve(backend);
    const service = await lab.expose('bench', { backends: [backend], targetPort: PEER_PORT });
    const direct = tcp(backend.address.IPv4, PEER_PORT);

    for (const contender of turns(session, 'none', 'iptables', 'nftables', 'holdfast', 'sockets')) {
      await lab.useProxy(CONTENDERS[contender].proxy, CONTENDERS[contender].flags);
      await lab.synced();
      const record = (row: string, value: number): void =>
        session.record(`${network}: ${row}`, contender, value);
      const proxied = contender !== 'none';

      const paths = { 'pod to ClusterIP': service.clusterIP(), 'pod to pod': direct };
      for (const [path, target] of Object.entries(paths)) {
        if (!proxied && target !== direct) continue;
        record(`${path}, round trip, µs`, (await bestTime(pod, 'round-trip', target)) / 1e3);
        record(`${path}, throughput, Gbit/s`, BLOCK_BITS / (await bestTime(pod, 'stream', target)));
        record(`${path}, connections/s`, 1e9 / (await bestTime(pod, 'connect', target)));
      }
      if (proxied && contender !== 'sockets') {
        const each = await bestTime(outsider, 'connect', service.nodePort(node));
        record('NodePort, connections/s', 1e9 / each);
      }
    }
    await lab.stop();
  }
};
