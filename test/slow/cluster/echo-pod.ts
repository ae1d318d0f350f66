// What the test's server pods run.
import { createServer } from 'node:net';
import { hostname } from 'node:os';
import { EchoServer } from '../../lab/traffic/server.ts';

const addresses = process.env.POD_IPS.split(',');
const options = { name: hostname(), addresses, port: 8080, protocols: ['TCP', 'UDP'] };
void EchoServer.start(options).then(() => {
  // A terminating pod keeps its UDP flows until its readiness probe fails, and a new socket that
  // reuses a port joins such a flow. So it fails the probe first, and serves until it is killed.
  const readiness = createServer((socket) => socket.destroy()).listen(8081);
  process.on('SIGTERM', () => readiness.close());
});
