// What the traffic policy Local means for this node, as balancers and dashboards see it.
import { FAMILIES, type Family, familyOf } from '../net/address.ts';
import type { Endpoint, ObjectKey, Service, ServicePort } from '../kube/objects.ts';
import type { ClusterStore } from '../kube/store.ts';

export interface DroppingPort {
  readonly policy: 'internal' | 'external';
  readonly family: Family;
}

export function familiesOf(service: Service): Family[] {
  return FAMILIES.filter((family) => service.clusterIPs.some((ip) => familyOf(ip) === family));
}

/** Distinct ready addresses on this node, over all ports. Drained ones take no traffic. */
export function countLocalEndpoints(
  store: ClusterStore,
  key: ObjectKey,
  family: Family,
  nodeName: string,
): number {
  const slices = store
    .slicesOf(key)
    .filter((slice) => slice.family === family && slice.ports.length > 0 && slice.weight !== 0);
  const local = slices.flatMap(({ endpoints }) =>
    endpoints.filter((endpoint) => endpoint.ready && endpoint.nodeName === nodeName),
  );
  return new Set(local.map(({ address }) => address)).size;
}

/** Service ports whose policy is Local and whose usable endpoints are all on other nodes. */
export function* droppingPorts(store: ClusterStore, nodeName: string): Generator<DroppingPort> {
  for (const service of store.services.values()) {
    if (service.internalPolicy !== 'Local' && service.externalPolicy !== 'Local') continue;
    for (const family of familiesOf(service)) {
      for (const port of service.ports) {
        const usable = usableEndpoints(store, service, port, family);
        if (usable.length === 0 || usable.some((endpoint) => endpoint.nodeName === nodeName))
          continue;
        if (service.internalPolicy === 'Local') yield { policy: 'internal', family };
        if (service.externalPolicy === 'Local') yield { policy: 'external', family };
      }
    }
  }
}

function usableEndpoints(
  store: ClusterStore,
  service: Service,
  port: ServicePort,
  family: Family,
): Endpoint[] {
  return store
    .slicesOf(service.key)
    .filter((slice) => slice.family === family && slice.weight !== 0)
    .filter(({ ports }) =>
      ports.some(({ name, protocol }) => name === port.name && protocol === port.protocol),
    )
    .flatMap(({ endpoints }) =>
      endpoints.filter(({ ready, serving, terminating }) => ready || (serving && terminating)),
    );
}
