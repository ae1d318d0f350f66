// Which NetworkPolicies stand in a connection's way. Nothing here has effects.
import type {
  V1LabelSelector,
  V1NetworkPolicy,
  V1NetworkPolicyPeer,
  V1NetworkPolicyPort,
  V1Pod,
} from '@kubernetes/client-node';
import type { Address } from '../../net/address.ts';
import { cidrContains, parseCidr } from '../../net/cidr.ts';
import { keyOf } from '../names.ts';
import { containerPortsOf } from './endpoints.ts';

type Labels = Readonly<Record<string, string>>;

export interface Party {
  readonly address: Address;
  /** Undefined for a node, or for an address outside the cluster. */
  readonly pod: V1Pod | undefined;
  readonly namespaceLabels: Labels;
}

export interface Connection {
  readonly client: Party;
  readonly backend: Party;
  readonly protocol: string;
  readonly port: number;
}

interface Rule {
  readonly to?: V1NetworkPolicyPeer[];
  readonly from?: V1NetworkPolicyPeer[];
  readonly ports?: V1NetworkPolicyPort[];
}

/** The policies that isolate the pod in this direction, unless one of them allows the connection. */
export function denyingPolicies(
  policies: readonly V1NetworkPolicy[],
  direction: 'Ingress' | 'Egress',
  connection: Connection,
): string[] {
  const { client, backend } = connection;
  const [{ pod }, peer] = direction === 'Egress' ? [client, backend] : [backend, client];
  if (!pod) return [];
  const namespace = pod.metadata?.namespace;
  const isolating = policies.filter(
    ({ metadata, spec }) =>
      metadata?.namespace === namespace &&
      spec?.policyTypes?.includes(direction) &&
      selects(spec.podSelector, pod.metadata?.labels),
  );
  const allows = ({ to, from, ports }: Rule): boolean =>
    anyOrAll(to ?? from, (one) => isPeer(one, peer, namespace)) &&
    anyOrAll(ports, (one) => isPort(one, connection));
  const rules = isolating.flatMap<Rule>(
    ({ spec }) => (direction === 'Egress' ? spec?.egress : spec?.ingress) ?? [],
  );
  return rules.some(allows) ? [] : isolating.map(keyOf);
}

/** In a rule, an empty list stands for everything. */
function anyOrAll<T>(items: readonly T[] | undefined, matches: (item: T) => boolean): boolean {
  return !items?.length || items.some(matches);
}

function isPeer(
  { ipBlock, namespaceSelector, podSelector }: V1NetworkPolicyPeer,
  { address, pod, namespaceLabels }: Party,
  policyNamespace: string | undefined,
): boolean {
  const holds = (text: string): boolean => {
    const cidr = parseCidr(text);
    return cidr !== undefined && cidrContains(cidr, address);
  };
  if (ipBlock) return holds(ipBlock.cidr) && !ipBlock.except?.some(holds);
  if (!pod || !selects(podSelector, pod.metadata?.labels)) return false;
  return namespaceSelector
    ? selects(namespaceSelector, namespaceLabels)
    : pod.metadata?.namespace === policyNamespace;
}

function isPort({ protocol = 'TCP', port, endPort }: V1NetworkPolicyPort, to: Connection): boolean {
  if (protocol !== to.protocol) return false;
  if (typeof port === 'number') return to.port >= port && to.port <= (endPort ?? port);
  const declared = containerPortsOf(to.backend.pod).filter((one) => one.containerPort === to.port);
  return port === undefined || declared.some(({ name }) => name === port);
}

function selects(selector: V1LabelSelector | undefined, labels: Labels = {}): boolean {
  const valueOf = (key: string): string | undefined =>
    Object.hasOwn(labels, key) ? labels[key] : undefined;
  return (
    Object.entries(selector?.matchLabels ?? {}).every(([key, value]) => valueOf(key) === value) &&
    (selector?.matchExpressions ?? []).every(({ key, operator, values }) => {
      const value = valueOf(key);
      const isThere = value !== undefined && (!values?.length || values.includes(value));
      return isThere === (operator === 'In' || operator === 'Exists');
    })
  );
}
