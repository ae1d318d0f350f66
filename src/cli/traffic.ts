// What `flow list`, `trace` and `top` share.
import type { Flags } from '../config/flags.ts';
import { integer, ipAddress, oneOf, text } from '../config/values.ts';
import type { Conversation, Endpoint } from '../datapath/observe/conversation.ts';
import { joinHostPort } from '../net/address.ts';
import type { Columns } from './output.ts';

const protocol = oneOf('TCP', 'UDP', 'SCTP');

export const SERVICE_FILTERS = {
  service: { type: text('[NAMESPACE/]NAME'), short: 's', help: 'Only this Service' },
  namespace: { type: text('NAME'), short: 'n', help: 'Only Services in this namespace' },
} as const satisfies Flags;

export const TRAFFIC_FILTERS = {
  ...SERVICE_FILTERS,
  address: { type: ipAddress, help: 'Only with a client, frontend or backend at this address' },
  port: { type: integer(1, 65535), help: 'Only with a client, frontend or backend on this port' },
  proto: {
    type: { ...protocol, parse: (given: string) => protocol.parse(given.toUpperCase()) },
    help: 'Only this protocol',
  },
} as const satisfies Flags;

export const CONVERSATION_COLUMNS: Columns<Conversation> = {
  SERVICE: ({ service, portName }) => formatServicePort(service, portName),
  PROTO: (row) => row.protocol,
  CLIENT: (row) => formatEndpoint(row.client),
  FRONTEND: (row) => formatEndpoint(row.frontend),
  BACKEND: (row) => formatEndpoint(row.backend),
};

export function formatServicePort(service?: string, port?: string): string | undefined {
  return service && port ? `${service}:${port}` : service;
}

/** A socket that has yet to connect has no port. */
export function formatEndpoint(endpoint: Endpoint | undefined): string | undefined {
  return endpoint?.port ? joinHostPort(endpoint.address, endpoint.port) : endpoint?.address;
}
