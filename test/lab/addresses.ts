// The lab's address plan. These addresses exist only inside the sandbox.
import type { Address, Family } from '../../src/net/address.ts';

export type PerFamily<T = Address> = Readonly<Record<Family, T>>;

export const SERVICE_CIDRS: PerFamily = { IPv4: '10.96.0.0/16', IPv6: 'fd00:96::/112' };

/** The sandbox itself on the nodes' network: their router, and their API server. */
export const ROUTER: PerFamily = { IPv4: '192.168.50.1', IPv6: 'fd00:50::1' };
