// What a flow and a trace event have in common, and the filter that picks among them.
import type { Address } from '../../net/address.ts';
import { nameOf, NO_ADDRESS } from '../maps/codec.ts';
import { type Backend, type PortName, Protocol, type Tuple } from '../maps/layout.gen.ts';

export interface Endpoint {
  readonly address: Address;
  readonly port: number;
}

export interface Conversation {
  /** `namespace/name`. Undefined if no Service is involved, or if it has been deleted. */
  readonly service: string | undefined;
  readonly portName: string | undefined;
  /** `TCP`, `UDP`, `SCTP`, or else a number. */
  readonly protocol: string;
  readonly client: Endpoint;
  readonly frontend: Endpoint;
  readonly backend: Endpoint | undefined;
}

export interface TrafficFilter {
  /** `namespace/name`, or a name in any namespace. */
  readonly service?: string | undefined;
  readonly namespace?: string | undefined;
  readonly protocol?: string | undefined;
  /** Of the client, the frontend or the backend. With `port`, both must match the same one. */
  readonly address?: Address | undefined;
  readonly port?: number | undefined;
}

export function conversationOf(tuple: Tuple, backend: Backend, name?: PortName): Conversation {
  return {
    service: name?.service,
    portName: name?.port,
    protocol: nameOf(Protocol, tuple.protocol).toUpperCase(),
    client: { address: tuple.source, port: tuple.sourcePort },
    frontend: { address: tuple.destination, port: tuple.destinationPort },
    backend:
      backend.address === NO_ADDRESS ? undefined : { address: backend.address, port: backend.port },
  };
}

export function matchesService({ service, namespace }: TrafficFilter, key = ''): boolean {
  return (
    (!service || key === service || key.endsWith(`/${service}`)) &&
    (!namespace || key.startsWith(`${namespace}/`))
  );
}

export function matches(filter: TrafficFilter, conversation: Conversation): boolean {
  const { service, protocol, client, frontend, backend } = conversation;
  const isWanted = (end: Endpoint | undefined): boolean =>
    end !== undefined &&
    (filter.address ?? end.address) === end.address &&
    (filter.port ?? end.port) === end.port;
  return (
    matchesService(filter, service) &&
    (filter.protocol ?? protocol) === protocol &&
    [client, frontend, backend].some(isWanted)
  );
}
