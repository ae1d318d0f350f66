import { type Host, Lab, tcp } from '../../test/lab/index.ts';
import type { Target } from '../../test/lab/traffic/types.ts';
import { type Contender, CONTENDERS } from '../contenders.ts';
import { inTurns, type Measure, type Trials } from '../measure.ts';
import { bestTime, PEER_PORT, serve } from './peer.ts';

const BLOCK_BITS = 8 * 2 ** 16;

export const sockets: Measure = async (session) => {
  for (const network of session.networks) {
    const contenders = session.among('none', 'iptables', 'nftables', 'holdfast', 'sockets');
    // Like nodes differ by a percent or two for as long as they live, so each round builds new ones.
    for (let round = 0; round < session.rounds; round++) {
      const lab = await Lab.start({ nodes: 0, proxy: 'none', network });
      const outsider = await lab.addOutsider('outsider');
      const trials = new Map<Contender, Trials>();
      for (const contender of contenders) {
        trials.set(contender, await setUp(lab, outsider, contender));
      }
      await inTurns({ ...session, rounds: 1 }, network, trials);
      await lab.stop();
      contenders.push(...contenders.splice(0, 1));
    }
  }
};

/** Two nodes of the contender's own: a client on one, and on the other a server for each path. */
async function setUp(lab: Lab, outsider: Host, contender: Contender): Promise<Trials> {
  const [node, peer] = [await lab.addNode(), await lab.addNode()];
  const client = await lab.addPod(`client-${node.name}`, node, { serve: false });
  const backend = await lab.addPod(`backend-${peer.name}`, peer, { serve: false });
  const server = await lab.addPod(`server-${peer.name}`, peer, { serve: false });
  await Promise.all([serve(backend), serve(server)]);
  const { proxy, flags } = CONTENDERS[contender];
  await Promise.all([node.useProxy(proxy, flags), peer.useProxy(proxy, flags)]);
  const service = await lab.expose(node.name, { backends: [backend], targetPort: PEER_PORT });

  const connections = async (from: Host, target: Target): Promise<number> =>
    1e9 / (await bestTime(from, 'connect', target));
  const path = (name: string, target: Target): Trials => ({
    [`${name}, round trip, µs`]: async () => (await bestTime(client, 'round-trip', target)) / 1e3,
    [`${name}, throughput, Gbit/s`]: async () =>
      BLOCK_BITS / (await bestTime(client, 'stream', target)),
    [`${name}, connections/s`]: () => connections(client, target),
  });
  return {
    ...path('pod to pod', tcp(server.address.IPv4, PEER_PORT)),
    ...(proxy !== 'none' && path('pod to ClusterIP', service.clusterIP())),
    ...(proxy !== 'none' &&
      contender !== 'sockets' && {
        'NodePort, connections/s': () => connections(outsider, service.nodePort(node)),
      }),
  };
}
