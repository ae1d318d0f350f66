// The ways in which a client can reach a Service, one for each path through the datapath.
import assert from 'node:assert/strict';
import type { Family } from '../../../src/net/address.ts';
import { both, CLUSTER_CIDRS, FAMILIES, LAN, WAN } from '../addresses.ts';
import { type Scene, setScene } from '../differential/scene.ts';
import type { Host } from '../host.ts';
import { Lab, type LabOptions } from '../lab.ts';
import type { ExposeOptions, LabService } from '../service.ts';
import type { Outcome, ProbeOptions, Target, Transport } from '../traffic/types.ts';
import { TRANSPORTS } from '../traffic/types.ts';
import type { Ends } from './read.ts';

export interface Way {
  readonly name: string;
  readonly service: LabService;
  readonly from: Host;
  readonly family: Family;
  readonly target: Target;
  readonly unconnected: boolean;
}

/** A lab with the usual clients and backends. It runs on manifests, unless kube-proxy is to read it. */
export async function startScene(options: LabOptions = {}): Promise<Scene> {
  const source = process.env.LAB_PROXY ? 'api' : 'manifests';
  return setScene(await Lab.start({ source, ...options }));
}

/**
 * Exposes a Service whose source ranges admit the whole lab. A socket hook cannot judge a range, so
 * the node reaches this load balancer address by the packet path.
 */
export function exposeGuarded(
  { lab }: Scene,
  name: string,
  options: ExposeOptions,
): Promise<LabService> {
  const loadBalancerSourceRanges = [LAN, WAN, CLUSTER_CIDRS].flatMap(both);
  return lab.expose(name, { loadBalancerSourceRanges, ...options });
}

/** From a pod, the node and outside; in both families; and for UDP, connected and not. */
export function waysTo(
  { node, clients }: Scene,
  service: LabService,
  protocols: readonly Transport[] = TRANSPORTS,
): Way[] {
  return protocols.flatMap((protocol) =>
    FAMILIES.flatMap((family) => {
      const dials = [
        [clients.pod, 'ClusterIP', service.clusterIP(protocol, family)],
        [node, 'ClusterIP', service.clusterIP(protocol, family)],
        [node, 'load balancer', service.loadBalancer(protocol, family)],
        [clients.outside, 'NodePort', service.nodePort(node, protocol, family)],
      ] as const;
      return dials.flatMap(([from, frontend, target]) =>
        (protocol === 'UDP' ? [false, true] : [false]).map((unconnected) => {
          const socket = `${unconnected ? 'unconnected ' : ''}${protocol} ${family}`;
          const name = `${from.name} to the ${frontend} of ${service.name}, ${socket}`;
          return { name, service, from, family, target, unconnected };
        }),
      );
    }),
  );
}

/** The backend's name, or else the verdict. */
export function resultOf({ backend, verdict }: Outcome): string {
  return backend ?? verdict;
}

/** Checks all cases at once, and fails with a line for each one that went wrong. */
export async function checkEach<T extends { name: string }>(
  cases: readonly T[],
  check: (each: T, index: number) => Promise<unknown>,
): Promise<void> {
  assert.notEqual(cases.length, 0, 'there is nothing to check');
  const results = await Promise.allSettled(cases.map(check));
  const failures = results.flatMap((result, index) =>
    result.status === 'rejected'
      ? [`${cases[index]?.name}: ${(result.reason as Error).message.replace(/\s+/g, ' ')}`]
      : [],
  );
  if (failures.length > 0) {
    assert.fail(`${failures.length} of ${cases.length} cases failed:\n${failures.join('\n')}`);
  }
}

/** Asserts who answered, or with what verdict the request failed. */
export function assertResult(outcome: Outcome, expected: string, what = 'the request'): void {
  const seen = JSON.stringify(outcome);
  assert.equal(resultOf(outcome), expected, `${what} should give ${expected}, not ${seen}`);
}

// Below the NodePorts and the ephemeral range, so that nothing else has them.
let lastPort = 20_000;

export function freshPort(): number {
  return ++lastPort;
}

/** One request that is sure to open a flow: a UDP socket could draw a port that still has one. */
export function probeAfresh(from: Host, target: Target, options?: ProbeOptions): Promise<Outcome> {
  const localPort = target.protocol === 'UDP' ? freshPort() : undefined;
  return from.probe(target, { localPort, ...options });
}

/** The ends of a new flow that goes this way, for packets made by hand. */
export function freshEnds({ from, family, target }: Omit<Way, 'service'>): Ends {
  return { from: [from.address[family], freshPort()], to: [target.address, target.port] };
}

/** One way for each kind of client, since hand-made packets have no socket to tell them apart. */
export function rawWaysTo(scene: Scene, service: LabService, protocol: Transport = 'UDP'): Way[] {
  return waysTo(scene, service, [protocol]).filter(
    ({ unconnected, name }) => !unconnected && !name.includes('load balancer'),
  );
}

/** Exposes each of the scene's backends as a Service that is named after it. */
export function exposeEach(scene: Scene): Promise<LabService[]> {
  const hosts = Object.values(scene.backends);
  return Promise.all(hosts.map((host) => exposeGuarded(scene, host.name, { backends: [host] })));
}
