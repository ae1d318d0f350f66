// Which endpoints take new connections. Programming and `explain` both ask `exclusionOf`.
import type { Address, Family } from '../net/address.ts';
import type { Endpoint, EndpointSlice, ServicePort } from '../source/objects.ts';

/** What the model needs to know of this node. */
export interface Locality {
  readonly nodeName: string;
  readonly zone: string | undefined;
  readonly primaryIPs: readonly Address[];
  /** Whether hints for nodes are honoured, and not only those for zones. */
  readonly preferSameNode: boolean;
}

/** The two sets of a Service port, named after the traffic policy that uses each. */
export type Scope = 'Cluster' | 'Local';
export const SCOPES: readonly Scope[] = ['Cluster', 'Local'];

export interface Candidate {
  readonly endpoint: Endpoint;
  readonly port: number;
}

/** How one set is drawn from the candidates. */
export interface Selection {
  readonly scope: Scope;
  readonly rule: 'ready' | 'hinted for this node' | 'hinted for this zone' | 'terminating';
}

export type Exclusion =
  | 'on another node'
  | 'not ready'
  | 'terminating, while others are ready'
  | 'hinted for another node'
  | 'hinted for another zone';

/** Every endpoint behind a Service port, once for each address and port. */
export function candidatesOf(
  slices: readonly EndpointSlice[],
  { name, protocol }: ServicePort,
  family: Family,
): Candidate[] {
  const byPort = new Map<number, Map<Address, Endpoint>>();
  for (const slice of slices) {
    if (slice.family !== family) continue;
    for (const offered of slice.ports) {
      if (offered.name !== name || offered.protocol !== protocol) continue;
      const known = byPort.get(offered.port) ?? new Map<Address, Endpoint>();
      byPort.set(offered.port, known);
      for (const endpoint of slice.endpoints) {
        const twin = known.get(endpoint.address);
        if (!twin || vigourOf(endpoint) > vigourOf(twin)) known.set(endpoint.address, endpoint);
      }
    }
  }
  const candidates: Candidate[] = [];
  for (const [port, known] of byPort) {
    for (const endpoint of known.values()) candidates.push({ endpoint, port });
  }
  return candidates;
}

export function select(scope: Scope, candidates: readonly Candidate[], here: Locality): Selection {
  const ready = candidates.filter(
    ({ endpoint }) => endpoint.ready && (scope === 'Cluster' || isOnNode(endpoint, here)),
  );
  if (ready.length === 0) return { scope, rule: 'terminating' };
  if (scope === 'Local') return { scope, rule: 'ready' };

  const hintsName = (kind: 'nodeHints' | 'zoneHints', place: string | undefined): boolean =>
    ready.every(({ endpoint }) => endpoint[kind].length > 0) &&
    ready.some(({ endpoint }) => names(endpoint[kind], place));
  if (here.preferSameNode && hintsName('nodeHints', here.nodeName)) {
    return { scope, rule: 'hinted for this node' };
  }
  return { scope, rule: hintsName('zoneHints', here.zone) ? 'hinted for this zone' : 'ready' };
}

/** Why an endpoint is left out of a set, or undefined if it is in. */
export function exclusionOf(
  endpoint: Endpoint,
  { scope, rule }: Selection,
  here: Locality,
): Exclusion | undefined {
  if (scope === 'Local' && !isOnNode(endpoint, here)) return 'on another node';

  const draining = endpoint.serving && endpoint.terminating;
  if (rule === 'terminating') return draining ? undefined : 'not ready';
  if (!endpoint.ready) return draining ? 'terminating, while others are ready' : 'not ready';

  switch (rule) {
    case 'ready':
      return undefined;
    case 'hinted for this node':
      return names(endpoint.nodeHints, here.nodeName) ? undefined : 'hinted for another node';
    case 'hinted for this zone':
      return names(endpoint.zoneHints, here.zone) ? undefined : 'hinted for another zone';
  }
}

export function isOnNode(endpoint: Endpoint, here: Locality): boolean {
  return endpoint.nodeName === here.nodeName;
}

function names(hints: readonly string[], place: string | undefined): boolean {
  return place !== undefined && hints.includes(place);
}

/** An address can stand in two slices while it moves between them, or passes to a new pod. */
function vigourOf({ terminating, ready, serving }: Endpoint): number {
  return 4 * Number(!terminating) + 2 * Number(ready) + Number(serving);
}
