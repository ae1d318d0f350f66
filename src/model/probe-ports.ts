// The built-in Service that the agent dials to prove that the datapath works.
import { type Address, FAMILIES, type Family } from '../net/address.ts';
import { STAND_INS } from './frontends.ts';
import { type PortId, portIdOf, type ProxiedPort } from './proxied-port.ts';

/** No Service can have this key, which lacks a slash. */
export const PROBE_SERVICE = 'holdfast:probe';
/** Its frontends are on the stand-in addresses, and its backends on loopback. */
export const PROBE_PORT = 7;
export const LOOPBACK: Readonly<Record<Family, Address>> = { IPv4: '127.0.0.1', IPv6: '::1' };

export type ProbeProtocol = 'TCP' | 'UDP';

export function probeIdOf(protocol: ProbeProtocol, family: Family): PortId {
  return portIdOf(PROBE_SERVICE, { name: '', protocol }, family);
}

const PROBE_IDS = FAMILIES.flatMap((family) => [
  probeIdOf('TCP', family),
  probeIdOf('UDP', family),
]);

/** For listings and counts, which leave the probe out. */
export function isProbe(id: PortId): boolean {
  return PROBE_IDS.includes(id);
}

export function probePort(
  protocol: ProbeProtocol,
  family: Family,
  listenerPort: number,
): ProxiedPort {
  const listener = { address: LOOPBACK[family], port: listenerPort };
  return {
    id: probeIdOf(protocol, family),
    service: PROBE_SERVICE,
    name: '',
    protocol,
    family,
    frontends: [{ address: STAND_INS[family], port: PROBE_PORT, protocol, kind: 'ClusterIP' }],
    internalLocal: false,
    externalLocal: false,
    affinitySeconds: 0,
    sourceRanges: undefined,
    algorithm: 'random',
    skipDeadBackends: false,
    schedules: undefined,
    backends: { Cluster: [{ ...listener, onNode: true }], Local: [] },
    localIsReady: false,
    members: protocol === 'UDP' ? [{ ...listener, inCluster: true, inLocal: false }] : [],
  };
}
