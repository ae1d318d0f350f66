import { type Destination, WILDCARD } from '../model/frontends.ts';
import { type Address, familyOf } from '../net/address.ts';
import { addressArgument, invalid, portArgument, protocolArgument } from './arguments.ts';
import type { ApiContext } from './context.ts';
import type { ExplainRequest } from './gen/holdfast/v1/status_pb.ts';
import { findPorts, findService, formatPorts } from './services.ts';

/** What an Explain request asks about: the address that it gives, or its Service's ClusterIP. */
export function destinationOf(
  api: ApiContext,
  request: ExplainRequest,
  client: Address | undefined,
): Destination {
  if (request.service !== '') return clusterIPOf(api, request, client);
  const address = addressArgument(request.address);
  if (address === WILDCARD[familyOf(address)]) {
    throw invalid("for a NodePort, give one of the node's addresses");
  }
  const protocol = protocolArgument(request.protocol || 'TCP');
  return { address, port: portArgument(request.port), protocol };
}

function clusterIPOf(
  api: ApiContext,
  request: ExplainRequest,
  client: Address | undefined,
): Destination {
  if (request.address !== '' || request.port !== 0) {
    throw invalid('give a Service, or an address and a port, but not both');
  }
  const service = findService(api, request.service);
  const family = client && familyOf(client);
  const address = service.clusterIPs.find((each) => !family || familyOf(each) === family);
  if (address === undefined)
    throw invalid(`${service.key} has no ClusterIP in the client's family`);

  const ports = findPorts(service, request.servicePort);
  const [first] = ports;
  if (!first || ports.some(({ port }) => port !== first.port)) {
    throw invalid(`${service.key} has ${formatPorts(ports)}: choose one as ${service.key}:PORT`);
  }
  const usual = ports.some(({ protocol }) => protocol === 'TCP') ? 'TCP' : first.protocol;
  return { address, port: first.port, protocol: protocolArgument(request.protocol || usual) };
}
