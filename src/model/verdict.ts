// What the datapath does with a new connection, with reasons. It follows bpf/select/select.h.
import type { Address } from '../net/address.ts';
import { cidrContains } from '../net/cidr.ts';
import type { Scope } from './endpoints.ts';
import type { FrontendKind } from './frontends.ts';
import type { ProxiedPort } from './proxied-port.ts';

export type Origin = 'node' | 'pod' | 'outside';

export interface Client {
  readonly origin: Origin;
  readonly address: Address;
}

export interface MasqueradeSettings {
  readonly masqueradeAll: boolean;
  /** Whether a pod's traffic can be told from other traffic, in this family. */
  readonly hasDetector: boolean;
}

type Policies = Pick<ProxiedPort, 'internalLocal' | 'externalLocal'>;

interface Reasoned<T> {
  readonly answer: T;
  readonly because: string;
}

export function scopeFor(port: Policies, kind: FrontendKind, origin: Origin): Reasoned<Scope> {
  if (kind === 'ClusterIP') {
    const answer = port.internalLocal ? 'Local' : 'Cluster';
    return { answer, because: `internalTrafficPolicy is ${answer}` };
  }
  if (!port.externalLocal)
    return { answer: 'Cluster', because: 'externalTrafficPolicy is Cluster' };
  return origin === 'outside'
    ? { answer: 'Local', because: 'externalTrafficPolicy is Local' }
    : {
        answer: 'Cluster',
        because: 'externalTrafficPolicy is Local, which binds only outside clients',
      };
}

export function verdictFor(
  port: ProxiedPort,
  kind: FrontendKind,
  client: Client,
): Reasoned<'forward' | 'reject' | 'drop'> {
  if (port.backends.Cluster.length === 0) {
    return { answer: 'reject', because: 'no node has a usable endpoint' };
  }
  const ranges = kind === 'LoadBalancer' ? port.sourceRanges : undefined;
  if (ranges && !ranges.some((range) => cidrContains(range, client.address))) {
    return { answer: 'drop', because: `${client.address} is outside loadBalancerSourceRanges` };
  }
  const { length } = port.backends[scopeFor(port, kind, client.origin).answer];
  if (length === 0) {
    return { answer: 'drop', because: 'the policy is Local, and this node has no usable endpoint' };
  }
  const count = length === 1 ? '1 endpoint takes' : `${length} endpoints take`;
  const affinity =
    port.affinitySeconds > 0 ? `; a client keeps its endpoint for ${port.affinitySeconds} s` : '';
  return { answer: 'forward', because: `${count} new connections${affinity}` };
}

/** Whether the client's address is replaced, hairpins apart. */
export function masqueradeFor(
  port: Policies,
  kind: FrontendKind,
  origin: Origin,
  { masqueradeAll, hasDetector }: MasqueradeSettings,
): Reasoned<boolean> {
  if (origin === 'node') {
    return {
      answer: false,
      because: 'the node uses the address that its route to the endpoint gives',
    };
  }
  if (kind !== 'ClusterIP') {
    const policy = port.externalLocal ? 'Local' : 'Cluster';
    return { answer: !port.externalLocal, because: `externalTrafficPolicy is ${policy}` };
  }
  if (masqueradeAll) return { answer: true, because: '--masquerade-all is set' };
  if (origin === 'pod') return { answer: false, because: 'the client is a pod' };
  return hasDetector
    ? { answer: true, because: 'the client is not a pod' }
    : { answer: false, because: 'no local detector is set, so any client may be a pod' };
}
