import type { Address, Family } from '../../../src/net/address.ts';
import type { Host } from '../host.ts';
import type { Lab } from '../lab.ts';
import type { LabNode } from '../node.ts';
import type { LabService } from '../service.ts';
import type { SocketOptions, Target, Transport } from '../traffic/types.ts';

export const ORIGINS = ['pod', 'node', 'outside', 'backend', 'far-pod', 'far-node'] as const;
export const PLACES = ['local', 'remote', 'local-host', 'remote-host', 'off-cluster'] as const;
export const FRONTENDS = [
  'clusterIP',
  'nodePort',
  'externalIP',
  'loadBalancer',
  'localhost',
] as const;

/** `backend` is the local backend itself, for hairpins. `far` means on the other node. */
export type Origin = (typeof ORIGINS)[number];
export type Place = (typeof PLACES)[number];
/** `localhost` is the NodePort on the loopback address. */
export type Frontend = (typeof FRONTENDS)[number];

/** The hosts that take part in a comparison. `node` is the one that outside traffic enters by. */
export interface Scene {
  readonly lab: Lab;
  readonly node: LabNode;
  readonly clients: Readonly<Record<Origin, Host>>;
  /** Each is named after its place. */
  readonly backends: Readonly<Record<Place, Host>>;
}

/** One way of dialling a Service. */
export interface Dial {
  readonly origin: Origin;
  readonly frontend: Frontend;
  readonly protocol: Transport;
  readonly family: Family;
}

export interface Case extends Dial {
  readonly name: string;
  readonly service: LabService;
  readonly from: Host;
  readonly target: Target;
  /** How many probes it takes to see every backend that may answer. */
  readonly probes: number;
  readonly socket?: SocketOptions;
  /** Whether kube-proxy must answer, where that shows that a policy is really in force. */
  readonly allowed?: boolean;
}

export async function setScene(lab: Lab): Promise<Scene> {
  const [node, far] = lab.nodes as [LabNode, LabNode];
  const [pod, farPod, outside, local, remote, localHost, remoteHost, offCluster] =
    await Promise.all([
      lab.addPod('pod', node),
      lab.addPod('far-pod', far),
      lab.addOutsider('outside', node),
      lab.addPod('local', node),
      lab.addPod('remote', far),
      lab.addPod('local-host', node, { hostNetwork: true }),
      lab.addPod('remote-host', far, { hostNetwork: true }),
      lab.addOutsider('off-cluster'),
    ]);
  return {
    lab,
    node,
    clients: { pod, node, outside, backend: local, 'far-pod': farPod, 'far-node': far },
    backends: {
      local,
      remote,
      'local-host': localHost,
      'remote-host': remoteHost,
      'off-cluster': offCluster,
    },
  };
}

/** Loopback is the node's alone; and all that the far node adds is how it reaches our NodePort. */
export function isWorthDialling({ origin, frontend }: Dial): boolean {
  if (frontend === 'localhost') return origin === 'node';
  return frontend === 'nodePort' || !origin.startsWith('far-');
}

export function caseOf(scene: Scene, service: LabService, dial: Dial, probes = 1): Case {
  const { origin, frontend, protocol, family } = dial;
  const name = `${origin} to ${frontend} of ${service.name}, ${protocol} ${family}`;
  const target = targetOf(scene, service, dial);
  return { ...dial, name, service, from: scene.clients[origin], target, probes };
}

function targetOf(
  { node }: Scene,
  service: LabService,
  { frontend, protocol, family }: Dial,
): Target {
  if (frontend === 'nodePort') return service.nodePort(node, protocol, family);
  if (frontend !== 'localhost') return service[frontend](protocol, family);
  const address = family === 'IPv4' ? '127.0.0.1' : '::1';
  return { protocol, address, port: service.nodePortNumber };
}

/** Names the host that has each address. A node has several: on its uplinks, bridge and tunnels. */
export async function addressOwners({ clients, backends }: Scene): Promise<Map<Address, string>> {
  const owners = new Map<Address, string>();
  for (const host of [...Object.values(clients), backends.remote]) {
    const listing = await host.ip('address show scope global');
    for (const [, address = ''] of listing.matchAll(/inet6? ([^/]+)/g))
      owners.set(address, host.name);
  }
  return owners;
}
