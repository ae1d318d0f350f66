// The backends of the built-in Service.
import { createSocket } from 'node:dgram';
import { once } from 'node:events';
import { type AddressInfo, createServer } from 'node:net';
import { isWhole } from '../../datapath/plan/entries.ts';
import type { Mirror } from '../../datapath/plan/mirror.ts';
import {
  PROBE_BACKEND,
  PROBE_IDS,
  probePort,
  type ProbeProtocol,
} from '../../model/probe-ports.ts';
import type { ProxiedPort } from '../../model/proxied-port.ts';

const ANY_PORT = 0;
const ignore = (): void => undefined;

/** Listens until `signal` aborts, and returns the ports that lead to the listeners. */
export function listenForProbes(mirror: Mirror, signal: AbortSignal): Promise<ProxiedPort[]> {
  const open = async (protocol: ProbeProtocol, listen: typeof listenTcp): Promise<ProxiedPort> => {
    // Taking the previous agent's port again leaves nothing to write on a restart.
    const held = mirror.port(PROBE_IDS[protocol])?.Cluster[0];
    const port = await listen(isWhole(held) ? held.port : ANY_PORT, signal).catch(() =>
      listen(ANY_PORT, signal),
    );
    return probePort(protocol, port);
  };
  return Promise.all([open('TCP', listenTcp), open('UDP', listenUdp)]);
}

/** Tells each client the address and port that it was seen to come from. */
async function listenTcp(port: number, signal: AbortSignal): Promise<number> {
  const server = createServer((socket) => {
    socket.on('error', ignore);
    socket.end(`${socket.remoteAddress ?? ''} ${socket.remotePort ?? 0}`, () => socket.destroy());
  });
  await once(server.listen({ host: PROBE_BACKEND, port, signal }), 'listening');
  return (server.on('error', ignore).address() as AddressInfo).port;
}

async function listenUdp(port: number, signal: AbortSignal): Promise<number> {
  const socket = createSocket({ type: 'udp4', signal });
  socket.on('message', (message, from) => {
    if (from.port !== 0) socket.send(message, from.port, from.address, ignore);
  });
  await once(socket.bind({ address: PROBE_BACKEND, port }), 'listening');
  return socket.on('error', ignore).address().port;
}
