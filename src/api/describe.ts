// The model's view of a Service, with its reasons, as messages of the API.
import { create } from '@bufbuild/protobuf';
import type { Agent } from '../agent/agent.ts';
import { formatId } from '../datapath/maps/codec.ts';
import {
  type Candidate,
  candidatesOf,
  exclusionOf,
  type Locality,
  select,
  type Selection,
  tallyOf,
} from '../model/endpoints.ts';
import { familiesOf, formatDestination, frontendsOf } from '../model/frontends.ts';
import {
  balancingOf,
  portIdOf,
  sourceRangesOf,
  type Surroundings,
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

export function describeService(agent: Agent, service: Service): pb.Service {
  const around = agent.reconciler.ownership.surroundingsOf(service.key);
  return create(pb.ServiceSchema, {
    name: service.key,
    internalTrafficPolicy: service.internalPolicy,
    externalTrafficPolicy: service.externalPolicy,
    affinitySeconds: service.affinitySeconds,
    ...balancingOf(service, around.here),
    ports: familiesOf(service).flatMap((family) =>
      service.ports.map((port) => describePort(service, port, family, around)),
    ),
    warnings: warningsOf(agent, service.key),
  });
}

/** Also reads from the kernel what has become of each endpoint. */
export function observeService(agent: Agent, service: Service): pb.Service {
  const described = describeService(agent, service);
  const balancing = balancingOf(
    service,
    agent.reconciler.ownership.surroundingsOf(service.key).here,
  );
  for (const port of described.ports) addObservations(port, balancing, agent.parts.datapath.tables);
  return described;
}

export function describePort(
  service: Service,
  port: ServicePort,
  family: Family,
  { slices, here, claims }: Surroundings,
): pb.Port {
  const candidates = candidatesOf(slices, port, family);
  const tally = tallyOf(candidates, here);
  const cluster = select('Cluster', tally, here);
  const local = usesLocalSet(service) ? select('Local', tally, here) : undefined;
  return create(pb.PortSchema, {
    name: port.name,
    protocol: port.protocol,
    family,
    id: formatId(portIdOf(service.key, port, family)),
    frontends: frontendsOf(service, port, family).map((frontend) => {
      const winner = claims.on(formatDestination(frontend))[0]?.service.key;
      return { ...frontend, lostTo: winner === service.key ? undefined : winner };
    }),
    sourceRanges: sourceRangesOf(service, family, here)?.map(formatCidr),
    endpoints: candidates.map((candidate) => ({
      address: candidate.endpoint.address,
      port: candidate.port,
      node: candidate.endpoint.nodeName,
      weight: candidate.weight,
      cluster: standingOf(candidate, cluster, here),
      local: local && standingOf(candidate, local, here),
    })),
  });
}

export function warningsOf(agent: Agent, service: ObjectKey): pb.Warning[] {
  return agent.reconciler.notices
    .of(service)
    .map(({ reason, note }) => create(pb.WarningSchema, { kind: reason, message: note }));
}

function standingOf(candidate: Candidate, selection: Selection, here: Locality): pb.Standing {
  const exclusion = exclusionOf(candidate, selection, here);
  return create(pb.StandingSchema, {
    included: exclusion === undefined,
    reason: exclusion ?? INCLUDED[selection.rule],
  });
}
