import { createSocket } from 'node:dgram';
import { once } from 'node:events';
import { connect } from 'node:net';
import { PROBE_BACKEND, PROBE_FRONTEND } from '../../model/probe-ports.ts';

const { address, port } = PROBE_FRONTEND;

/**
 * Returns which hook did the translating. The cgroup hook acts before the socket has a source, so
 * the connection is then a plain one over loopback; tc can only rewrite packets on their way.
 */
export async function dialTcp(signal: AbortSignal): Promise<'cgroup' | 'tc'> {
  const socket = connect({ host: address, port });
  try {
    const [seen] = (await once(socket, 'data', { signal })) as [Buffer];
    const own = `${socket.localAddress ?? ''} ${socket.localPort ?? 0}`;
    return socket.localAddress === PROBE_BACKEND && seen.toString() === own ? 'cgroup' : 'tc';
  } finally {
    socket.destroy();
  }
}

/** A connected socket, whose packets pass the tc programs on the loopback device both ways. */
export async function dialUdp(signal: AbortSignal): Promise<void> {
  const socket = createSocket('udp4');
  try {
    socket.connect(port, address);
    await once(socket, 'connect', { signal });
    socket.send('probe', (error) => error && socket.emit('error', error));
    await once(socket, 'message', { signal });
  } finally {
    socket.on('error', () => undefined).close();
  }
}
