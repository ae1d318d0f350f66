// What the test's server pods run.
import { hostname } from 'node:os';
import { EchoServer } from '../../lab/traffic/server.ts';

const addresses = process.env.POD_IPS.split(',');
void EchoServer.start({ name: hostname(), addresses, port: 8080, protocols: ['TCP', 'UDP'] });
