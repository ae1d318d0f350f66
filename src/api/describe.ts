// The model's view of a Service, with its reasons, as messages of the API.
import { create } from '@bufbuild/protobuf';
import type { ApiContext } from './context.ts';
import { formatId } from '../datapath/maps/codec.ts';
import {
  type Candidate,
  candidatesOf,
  exclusionOf,
  type Locality,
  select,
  type Selection,
  countReady,
} from '../model/endpoints.ts';
import { familiesOf, frontendsOf } from '../model/frontends.ts';
import {
  balancingOf,
  entriesPerPort,
  portIdOf,
  sourceRangesOf,
  type ServiceContext,
  usesLocalSet,
} from '../model/proxied-port.ts';
import type { Family } from '../net/address.ts';
import { formatCidr } from '../net/cidr.ts';
import type { ObjectKey, Service, ServicePort } from '../kube/objects.ts';
import * as pb from './gen/holdfast/v1/status_pb.ts';
import { addObservations } from './observations.ts';

const INCLUDED: Readonly<Record<Selection['rule'], string>> = {
  ready: 'ready',
  'hinted for this node': 'ready, and hinted for this node',
  'hinted for this zone': 'ready, and hinted for this zone',
  terminating: 'terminating, but serving while none is ready',
};

/** Describing and encoding this many frontends and endpoints takes about 50 ms. */
const MAX_ENTRIES = 10_000;

/** Ports past `MAX_ENTRIES` are counted and not described. They can be asked for one at a time. */
export function describeService(
  api: ApiContext,
  service: Service,
  ports = service.ports,
): pb.Service {
  const context = api.view.contextOf(service.key);
  const fitting = Math.floor(MAX_ENTRIES / entriesPerPort(service, context.slices));
  const shown = ports.slice(0, Math.max(1, fitting));
  return create(pb.ServiceSchema, {
    name: service.key,
    internalTrafficPolicy: service.internalPolicy,
    externalTrafficPolicy: service.externalPolicy,
    affinitySeconds: service.affinitySeconds,
    ...balancingOf(service, context.here),
    ports: familiesOf(service).flatMap((family) =>
      shown.map((port) => describePort(service, port, family, context)),
    ),
    portsOmitted: ports.length - shown.length,
    warnings: warningsOf(api, service.key),
  });
}

/** Also reads from the kernel what has become of each endpoint. */
export function observeService(
  api: ApiContext,
  service: Service,
  ports: Service['ports'],
): pb.Service {
  const described = describeService(api, service, ports);
  const balancing = balancingOf(service, api.view.contextOf(service.key).here);
  for (const port of described.ports) addObservations(port, balancing, api.datapath.tables);
  return described;
}

export function describePort(
  service: Service,
  port: ServicePort,
  family: Family,
  { slices, here, claims }: ServiceContext,
): pb.Port {
  const candidates = candidatesOf(slices, port, family);
  const counts = countReady(candidates, here);
  const cluster = select('Cluster', counts, here);
  const local = usesLocalSet(service) ? select('Local', counts, here) : undefined;
  return create(pb.PortSchema, {
    name: port.name,
    protocol: port.protocol,
    family,
    id: formatId(portIdOf(service.key, port, family)),
    frontends: frontendsOf(service, port, family).map((frontend) => {
      const winner = claims.winnerOf(frontend)?.service.key;
      return { ...frontend, lostTo: winner === service.key ? undefined : winner };
    }),
    sourceRanges: sourceRangesOf(service, family, here)?.map(formatCidr),
    endpoints: candidates.map((candidate) => ({
      address: candidate.endpoint.address,
      port: candidate.port,
      node: candidate.endpoint.nodeName,
      pod: candidate.endpoint.pod,
      weight: candidate.weight,
      cluster: standingOf(candidate, cluster, here),
      local: local && standingOf(candidate, local, here),
    })),
  });
}

export function warningsOf(api: ApiContext, service: ObjectKey): pb.Warning[] {
  return api.view
    .warningsOf(service)
    .map(({ reason, note }) => create(pb.WarningSchema, { kind: reason, message: note }));
}

function standingOf(candidate: Candidate, selection: Selection, here: Locality): pb.Standing {
  const exclusion = exclusionOf(candidate, selection, here);
  return create(pb.StandingSchema, {
    included: exclusion === undefined,
    reason: exclusion ?? INCLUDED[selection.rule],
  });
}
