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

export interface Backend {
  readonly address: Address;
  readonly port: number;
  readonly onNode: boolean;
  /** Absent means 1. */
  readonly weight?: number;
}

export interface Candidate {
  readonly endpoint: Endpoint;
  readonly port: number;
  readonly weight: number;
}

/** Counts of the ready candidates that are not drained. They decide a set's `Selection`. */
export interface ReadyCounts {
  ready: number;
  local: number;
  /** Those with hints of each kind, and those whose hints name this place. */
  byNode: number;
  forThisNode: number;
  byZone: number;
  forThisZone: number;
}

/** The rule that picks one set's backends from the candidates. */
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
  // In a fixed order, so that among equal duplicates every node keeps the same one.
  for (const slice of slices.toSorted((a, b) => (a.key < b.key ? -1 : 1))) {
    if (slice.family !== family) continue;
    const { weight = 1 } = slice;
    for (const offered of slice.ports) {
      if (offered.name !== name || offered.protocol !== protocol) continue;
      const known = byPort.get(offered.port) ?? new Map<Address, Candidate>();
      byPort.set(offered.port, known);
      for (const endpoint of slice.endpoints) {
        const duplicate = known.get(endpoint.address);
        const candidate = { endpoint, port: offered.port, weight };
        if (!duplicate || outranks(candidate, duplicate)) known.set(endpoint.address, candidate);
      }
    }
  }
  const candidates: Candidate[] = [];
  for (const known of byPort.values()) {
    for (const candidate of known.values()) candidates.push(candidate);
  }
  return candidates;
}

export function countReady(candidates: readonly Candidate[], here: Locality): ReadyCounts {
  const counts = { ready: 0, local: 0, byNode: 0, forThisNode: 0, byZone: 0, forThisZone: 0 };
  for (const { endpoint, weight } of candidates) {
    if (!endpoint.ready || weight === 0) continue;
    counts.ready++;
    counts.local += Number(isOnNode(endpoint, here));
    counts.byNode += Number(endpoint.nodeHints.length > 0);
    counts.forThisNode += Number(hintsAt(endpoint.nodeHints, here.nodeName));
    counts.byZone += Number(endpoint.zoneHints.length > 0);
    counts.forThisZone += Number(hintsAt(endpoint.zoneHints, here.zone));
  }
  return counts;
}

export function select(scope: Scope, counts: ReadyCounts, here: Locality): Selection {
  if (scope === 'Local') return { scope, rule: counts.local > 0 ? 'ready' : 'terminating' };
  if (counts.ready === 0) return { scope, rule: 'terminating' };
  if (here.preferSameNode && counts.byNode === counts.ready && counts.forThisNode > 0) {
    return { scope, rule: 'hinted for this node' };
  }
  const zoned = counts.byZone === counts.ready && counts.forThisZone > 0;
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
      return hintsAt(endpoint.nodeHints, here.nodeName) ? undefined : 'hinted for another node';
    case 'hinted for this zone':
      return hintsAt(endpoint.zoneHints, here.zone) ? undefined : 'hinted for another zone';
  }
}

export function isOnNode(endpoint: Endpoint, here: Locality): boolean {
  return endpoint.nodeName === here.nodeName;
}

function hintsAt(hints: readonly string[], place: string | undefined): boolean {
  return place !== undefined && hints.includes(place);
}

/** An address can be in two slices while it moves between them, or passes to a new pod. */
function outranks(a: Candidate, b: Candidate): boolean {
  return (healthRank(a.endpoint) - healthRank(b.endpoint) || a.weight - b.weight) > 0;
}

function healthRank({ terminating, ready, serving }: Endpoint): number {
  return 4 * Number(!terminating) + 2 * Number(ready) + Number(serving);
}
