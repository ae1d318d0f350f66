// The built-in Service that the agent dials to prove that the datapath works.
import { STAND_IN } from './frontends.ts';
import { type PortId, portIdOf, type ProxiedPort } from './proxied-port.ts';

/** No Service can have this key, which lacks a slash. */
export const PROBE_SERVICE = 'holdfast:probe';
export const PROBE_FRONTEND = { address: STAND_IN, port: 7 } as const;
export const PROBE_BACKEND = '127.0.0.1';

export type ProbeProtocol = 'TCP' | 'UDP';

function idOf(protocol: ProbeProtocol): PortId {
  return portIdOf(PROBE_SERVICE, { name: '', protocol }, 'IPv4');
}

export const PROBE_IDS: Readonly<Record<ProbeProtocol, PortId>> = {
  TCP: idOf('TCP'),
  UDP: idOf('UDP'),
};

/** For listings and counts, which leave the probe out. */
export function isProbe(id: PortId): boolean {
  return id === PROBE_IDS.TCP || id === PROBE_IDS.UDP;
}

export function probePort(protocol: ProbeProtocol, listenerPort: number): ProxiedPort {
  const listener = { address: PROBE_BACKEND, port: listenerPort };
  return {
    id: PROBE_IDS[protocol],
    service: PROBE_SERVICE,
    name: '',
    protocol,
    family: 'IPv4',
    frontends: [{ ...PROBE_FRONTEND, protocol, kind: 'ClusterIP' }],
    internalLocal: false,
    externalLocal: false,
    affinitySeconds: 0,
    sourceRanges: undefined,
    algorithm: 'random',
    skipDeadBackends: false,
    schedules: undefined,
    backends: { Cluster: [{ ...listener, onNode: true }], Local: [] },
    members: protocol === 'UDP' ? [{ ...listener, inCluster: true, inLocal: false }] : [],
  };
}
