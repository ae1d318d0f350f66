// Which endpoints take new connections. Programming and `explain` both ask `exclusionOf`.
import type { Address, Family } from '../net/address.ts';
import type { Algorithm, Endpoint, EndpointSlice, ServicePort } from '../kube/objects.ts';

/** What the model needs to know of this node. */
export interface Locality {
  readonly nodeName: string;
  readonly zone: string | undefined;
  readonly primaryIPs: readonly Address[];
  /** Whether hints for nodes are honoured, and not only those for zones. */
  readonly preferSameNode: boolean;
  /** These two are for Services whose annotations do not say. */
  readonly algorithm: Algorithm;
  readonly skipDeadBackends: boolean;
}

/** The two sets of a Service port, named after the traffic policy that uses each. */
export type Scope = 'Cluster' | 'Local';
export const SCOPES: readonly Scope[] = ['Cluster', 'Local'];

export interface Candidate {
  readonly endpoint: Endpoint;
  readonly port: number;
  readonly weight: number;
}

/** Counts of the ready candidates that are not drained. They alone decide how a set is drawn. */
export interface Tally {
  ready: number;
  local: number;
  /** Those with hints of each kind, and those whose hints name this place. */
  byNode: number;
  forThisNode: number;
  byZone: number;
  forThisZone: number;
}

/** How one set is drawn from the candidates. */
export interface Selection {
  readonly scope: Scope;
  readonly rule: 'ready' | 'hinted for this node' | 'hinted for this zone' | 'terminating';
}

export type Exclusion =
  | 'on another node'
  | 'drained by a weight of 0'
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
  const byPort = new Map<number, Map<Address, Candidate>>();
  // In a fixed order, so that among equal twins every node keeps the same one.
  for (const slice of slices.toSorted((a, b) => (a.key < b.key ? -1 : 1))) {
    if (slice.family !== family) continue;
    const { weight = 1 } = slice;
    for (const offered of slice.ports) {
      if (offered.name !== name || offered.protocol !== protocol) continue;
      const known = byPort.get(offered.port) ?? new Map<Address, Candidate>();
      byPort.set(offered.port, known);
      for (const endpoint of slice.endpoints) {
        const twin = known.get(endpoint.address);
        const candidate = { endpoint, port: offered.port, weight };
        if (!twin || outranks(candidate, twin)) known.set(endpoint.address, candidate);
      }
    }
  }
  const candidates: Candidate[] = [];
  for (const known of byPort.values()) {
    for (const candidate of known.values()) candidates.push(candidate);
  }
  return candidates;
}

export function tallyOf(candidates: readonly Candidate[], here: Locality): Tally {
  const tally = { ready: 0, local: 0, byNode: 0, forThisNode: 0, byZone: 0, forThisZone: 0 };
  for (const { endpoint, weight } of candidates) {
    if (!endpoint.ready || weight === 0) continue;
    tally.ready++;
    tally.local += Number(isOnNode(endpoint, here));
    tally.byNode += Number(endpoint.nodeHints.length > 0);
    tally.forThisNode += Number(names(endpoint.nodeHints, here.nodeName));
    tally.byZone += Number(endpoint.zoneHints.length > 0);
    tally.forThisZone += Number(names(endpoint.zoneHints, here.zone));
  }
  return tally;
}

export function select(scope: Scope, tally: Tally, here: Locality): Selection {
  if (scope === 'Local') return { scope, rule: tally.local > 0 ? 'ready' : 'terminating' };
  if (tally.ready === 0) return { scope, rule: 'terminating' };
  if (here.preferSameNode && tally.byNode === tally.ready && tally.forThisNode > 0) {
    return { scope, rule: 'hinted for this node' };
  }
  const zoned = tally.byZone === tally.ready && tally.forThisZone > 0;
  return { scope, rule: zoned ? 'hinted for this zone' : 'ready' };
}

/** Why an endpoint is left out of a set, or undefined if it is in. */
export function exclusionOf(
  { endpoint, weight }: Candidate,
  { scope, rule }: Selection,
  here: Locality,
): Exclusion | undefined {
  if (scope === 'Local' && !isOnNode(endpoint, here)) return 'on another node';
  if (weight === 0) return 'drained by a weight of 0';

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
function outranks(a: Candidate, b: Candidate): boolean {
  return (vigourOf(a.endpoint) - vigourOf(b.endpoint) || a.weight - b.weight) > 0;
}

function vigourOf({ terminating, ready, serving }: Endpoint): number {
  return 4 * Number(!terminating) + 2 * Number(ready) + Number(serving);
}
