// The ways to a Service that the guests with a lab try.
import { everyWay } from '../../lab/agent.ts';
import { assertResult, checkEach } from '../../lab/packets/ways.ts';

/** Long enough for an emulated machine that is also verifying programs. */
export const SLOWLY = { timeoutMs: 120_000 };

/** From a pod, the node and outside, over TCP and UDP, in both families. */
export function waysVia(node, pod, service, outsider) {
  const inside = everyWay((...way) => service.clusterIP(...way));
  const outside = everyWay((...way) => service.nodePort(node, ...way));
  const from = (host) => (target) => {
    const name = `${host.name} to ${target.protocol} ${target.address} ${target.port}`;
    return { name, host, target };
  };
  return [...inside.map(from(pod)), ...inside.map(from(node)), ...outside.map(from(outsider))];
}

/** Opens a socket on each way. Returns a check that they, and new ones, reach the backend. */
export async function hold(ways, backend) {
  const sockets = await Promise.all(ways.map(({ host, target }) => host.connect(target, SLOWLY)));
  await checkEach(ways, async (_, index) => assertResult(sockets[index].first, backend.name));
  const check = () =>
    checkEach(ways, async ({ host, target }, index) => {
      assertResult(await sockets[index].request(SLOWLY), backend.name, 'the old socket');
      assertResult(await host.probe(target, SLOWLY), backend.name, 'a new socket');
    });
  return { check, close: () => Promise.all(sockets.map((socket) => socket.close())) };
}
