// The lab's address plan. These addresses exist only inside the sandbox.
import { type Address, addressBytes, type Family, readAddress } from '../../src/net/address.ts';

export { FAMILIES } from '../../src/net/address.ts';

export type PerFamily<T = Address> = Readonly<Record<Family, T>>;

/** The nodes' network. */
export const LAN: PerFamily = { IPv4: '192.168.50.0/24', IPv6: 'fd00:50::/64' };
/** Hosts outside the cluster, on the far side of the router. */
export const WAN: PerFamily = { IPv4: '198.51.100.0/24', IPv6: '2001:db8:100::/64' };
export const CLUSTER_CIDRS: PerFamily = { IPv4: '10.244.0.0/16', IPv6: 'fd00:244::/48' };
export const SERVICE_CIDRS: PerFamily = { IPv4: '10.96.0.0/16', IPv6: 'fd00:96::/112' };
export const LOAD_BALANCER_CIDRS: PerFamily = { IPv4: '198.18.0.0/16', IPv6: '2001:db8:18::/64' };
export const EXTERNAL_IP_CIDRS: PerFamily = { IPv4: '198.19.0.0/16', IPv6: '2001:db8:19::/64' };
/** The ranges whose addresses no host owns. */
export const VIRTUAL_CIDRS = [SERVICE_CIDRS, LOAD_BALANCER_CIDRS, EXTERNAL_IP_CIDRS];

/** The test process itself on the nodes' network, and so the API server. */
export const SANDBOX_ADDRESS = hostIn(LAN, 1);
export const ROUTER_ADDRESS = hostIn(LAN, 254);

export function perFamily<T>(make: (family: Family) => T): PerFamily<T> {
  return { IPv4: make('IPv4'), IPv6: make('IPv6') };
}

/** The IPv4 value, then the IPv6 one. */
export function both<T>(values: PerFamily<T>): T[] {
  return [values.IPv4, values.IPv6];
}

/** The network's `number`th address. */
export function hostIn(network: PerFamily, number: number): PerFamily {
  return perFamily((family) => {
    const bytes = addressBytes(network[family].replace(/\/.*/, ''));
    bytes.writeUInt32BE(bytes.readUInt32BE(12) + number, 12);
    return readAddress(bytes);
  });
}

/** The address with the network's prefix length, as `ip address add` takes it. */
export function onNetwork(address: PerFamily, network: PerFamily): PerFamily {
  return perFamily((family) => network[family].replace(/^[^/]+/, address[family]));
}

export function podCidrsOf(nodeNumber: number): PerFamily {
  return { IPv4: `10.244.${nodeNumber}.0/24`, IPv6: `fd00:244:0:${nodeNumber}::/64` };
}
