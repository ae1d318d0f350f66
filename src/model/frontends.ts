import {
  type Address,
  type Family,
  familyOf,
  joinHostPort,
  type Protocol,
} from '../net/address.ts';
import type { Service, ServicePort } from '../kube/objects.ts';

export type FrontendKind = 'ClusterIP' | 'NodePort' | 'LoadBalancer' | 'ExternalIP';

/** What a client dials. */
export interface Destination {
  readonly address: Address;
  readonly port: number;
  readonly protocol: Protocol;
}

export interface Frontend extends Destination {
  readonly kind: FrontendKind;
}

/** A NodePort answers on many addresses, and is filed under this one. */
export const WILDCARD: Readonly<Record<Family, Address>> = { IPv4: '0.0.0.0', IPv6: '::' };

/** Reserved for the node's connected UDP sockets and for the agent's probe. */
export const STAND_INS: Readonly<Record<Family, Address>> = {
  IPv4: '169.254.72.70',
  IPv6: 'fd48:6f6c:6466::1',
};

/** For each Service and family. A port is written in one step, which other Services wait for. */
export const MAX_ADDRESSES = 2048;

/** Such as `10.96.0.10:53/UDP`. Equal destinations have equal text. */
export function formatDestination({ address, port, protocol }: Destination): string {
  return `${joinHostPort(address, port)}/${protocol}`;
}

/** A Service has frontends only in the families of its ClusterIPs. */
export function familiesOf(service: Service): Family[] {
  return [...new Set(service.clusterIPs.map(familyOf))];
}

export function addressesOf(service: Service): Address[] {
  return [...service.clusterIPs, ...service.loadBalancerIPs, ...service.externalIPs];
}

/** The addresses that a Service asks for, each once, and no more than `MAX_ADDRESSES`. */
export function frontendAddressesOf(service: Service, family: Family): Map<Address, FrontendKind> {
  const kinds = new Map<Address, FrontendKind>();
  const add = (kind: FrontendKind, addresses: readonly Address[]): void => {
    for (const address of addresses) {
      if (kinds.size === MAX_ADDRESSES) return;
      const isReserved = address === WILDCARD[family] || address === STAND_INS[family];
      if (familyOf(address) === family && !isReserved && !kinds.has(address)) {
        kinds.set(address, kind);
      }
    }
  };
  add('ClusterIP', service.clusterIPs);
  // Before the external IPs, so that an address listed as both keeps its source ranges.
  add('LoadBalancer', service.loadBalancerIPs);
  add('ExternalIP', service.externalIPs);
  return kinds;
}

export function hasTooManyAddresses(service: Service): boolean {
  const addresses = addressesOf(service);
  if (addresses.length <= MAX_ADDRESSES) return false;
  return familiesOf(service).some(
    (family) => new Set(addresses.filter((each) => familyOf(each) === family)).size > MAX_ADDRESSES,
  );
}

/** The frontends that a Service asks for, each once. Another Service may have a better claim. */
export function frontendsOf(service: Service, port: ServicePort, family: Family): Frontend[] {
  const { protocol, nodePort } = port;
  const frontends: Frontend[] = [];
  for (const [address, kind] of frontendAddressesOf(service, family)) {
    frontends.push({ address, port: port.port, protocol, kind });
  }
  if (nodePort !== 0) {
    frontends.push({ address: WILDCARD[family], port: nodePort, protocol, kind: 'NodePort' });
  }
  return frontends;
}
