import { createHash } from 'node:crypto';
import { type Address, type Family, familyOf, type Protocol } from '../net/address.ts';
import { type Cidr, cidrContains, cidrFromWide, formatCidr } from '../net/cidr.ts';
import type { EndpointSlice, ObjectKey, Service, ServicePort } from '../source/objects.ts';
import type { Claims } from './claims.ts';
import {
  candidatesOf,
  exclusionOf,
  isOnNode,
  type Locality,
  type Scope,
  select,
} from './endpoints.ts';
import { familiesOf, formatDestination, type Frontend, frontendsOf } from './frontends.ts';

/** Names one port of a Service in one family. Never 0. */
export type PortId = bigint;

export interface Backend {
  readonly address: Address;
  readonly port: number;
  readonly onNode: boolean;
}

/** An endpoint that UDP flows may stay on, and the sets in which affinity may choose it. */
export interface Member {
  readonly address: Address;
  readonly port: number;
  readonly inCluster: boolean;
  readonly inLocal: boolean;
}

/** One port of a Service in one family, as this node should serve it. */
export interface ProxiedPort {
  readonly id: PortId;
  readonly service: ObjectKey;
  readonly name: string;
  readonly protocol: Protocol;
  readonly family: Family;
  /** Without those that another Service has won. */
  readonly frontends: readonly Frontend[];
  readonly internalLocal: boolean;
  readonly externalLocal: boolean;
  readonly affinitySeconds: number;
  /** Who may use the load balancer frontends. Undefined means anyone. */
  readonly sourceRanges: readonly Cidr[] | undefined;
  /** The Local set is empty unless a policy is Local. */
  readonly backends: Readonly<Record<Scope, readonly Backend[]>>;
  /** Empty unless the port is UDP or has affinity. */
  readonly members: readonly Member[];
}

/** All that the ports of a Service depend on, besides the Service itself. */
export interface Surroundings {
  readonly slices: readonly EndpointSlice[];
  readonly here: Locality;
  readonly claims: Claims;
}

/** Stored in the kernel: a change here would make an upgrade rewrite every Service. */
export function portIdOf(
  service: ObjectKey,
  port: Pick<ServicePort, 'name' | 'protocol'>,
  family: Family,
): PortId {
  const name = [service, port.name, port.protocol, family].join('\0');
  return createHash('sha256').update(name).digest().readBigUInt64BE() || 1n;
}

/** Lazy, so that a caller can give up early on a Service that is too large. */
export function* proxiedPortsOf(service: Service, around: Surroundings): Generator<ProxiedPort> {
  for (const family of familiesOf(service)) {
    for (const port of service.ports) yield proxiedPort(service, port, family, around);
  }
}

export function proxiedPort(
  service: Service,
  port: ServicePort,
  family: Family,
  around: Surroundings,
): ProxiedPort {
  const frontends = frontendsOf(service, port, family).filter((frontend) => {
    const [winner] = around.claims.on(formatDestination(frontend));
    return winner?.service === service && winner.port === port;
  });
  const { backends, members } = chooseBackends(service, port, family, around);
  return {
    id: portIdOf(service.key, port, family),
    service: service.key,
    name: port.name,
    protocol: port.protocol,
    family,
    frontends,
    internalLocal: service.internalPolicy === 'Local',
    externalLocal: service.externalPolicy === 'Local',
    affinitySeconds: service.affinitySeconds,
    sourceRanges: sourceRangesOf(service, family, around.here),
    backends,
    members,
  };
}

export function usesLocalSet({ internalPolicy, externalPolicy }: Service): boolean {
  return internalPolicy === 'Local' || externalPolicy === 'Local';
}

function chooseBackends(
  service: Service,
  servicePort: ServicePort,
  family: Family,
  { slices, here }: Surroundings,
): Pick<ProxiedPort, 'backends' | 'members'> {
  const candidates = candidatesOf(slices, servicePort, family);
  const keepsMembers = servicePort.protocol === 'UDP' || service.affinitySeconds > 0;
  const cluster = select('Cluster', candidates, here);
  const local = usesLocalSet(service) ? select('Local', candidates, here) : undefined;

  const backends: Record<Scope, Backend[]> = { Cluster: [], Local: [] };
  const members: Member[] = [];
  for (const { endpoint, port } of candidates) {
    const { address } = endpoint;
    const backend = { address, port, onNode: isOnNode(endpoint, here) };
    const inCluster = exclusionOf(endpoint, cluster, here) === undefined;
    const inLocal = local !== undefined && exclusionOf(endpoint, local, here) === undefined;
    if (inCluster) backends.Cluster.push(backend);
    if (inLocal) backends.Local.push(backend);
    if (keepsMembers && (inCluster || inLocal || endpoint.serving)) {
      members.push({ address, port, inCluster, inLocal });
    }
  }
  return { backends, members };
}

export function sourceRangesOf(
  service: Service,
  family: Family,
  here: Locality,
): Cidr[] | undefined {
  const ranges = service.sourceRanges.filter(({ address }) => familyOf(address) === family);
  const guarded = service.loadBalancerIPs.filter((address) => familyOf(address) === family);
  if (guarded.length === 0 || ranges.length === 0 || ranges.some(({ length }) => length === 0)) {
    return undefined;
  }
  // A node that owns a load balancer's address dials it from that address, not from its own.
  if (here.primaryIPs.some((own) => ranges.some((range) => cidrContains(range, own)))) {
    ranges.push(...guarded.map((address) => cidrFromWide(address, 128)));
  }
  return [...new Map(ranges.map((range) => [formatCidr(range), range])).values()];
}
