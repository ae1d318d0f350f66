import { CLUSTER_CIDRS, LAN, type PerFamily } from '../addresses.ts';
import { addRoutes, forBothFamilies } from '../links.ts';
import type { LabNode, Pod } from '../node.ts';
import type { Router } from '../router.ts';

/** What a CNI does. */
export interface NetworkStyle {
  /** Prepares a node whose `eth0` is already up. */
  setUp(node: LabNode, router: Router): Promise<void>;
  /** Lets `node` reach the pods of `peer`. Called for each direction. */
  join(node: LabNode, peer: LabNode): Promise<void>;
  /** Gives the pod its `eth0`, and its node the other end, named `pod.device`. */
  attach(pod: Pod): Promise<void>;
  /** Enforces a NetworkPolicy on the pod. Only a CNI with a policy engine has this. */
  isolate?(pod: Pod, policy: NetworkPolicy): Promise<void>;
  /** What the CNI's agent does on finding that another program has moved or removed its rules. */
  resync?(node: LabNode): Promise<void>;
}

/** The pods that are allowed, on their server port. A direction that is left out stays open. */
export interface NetworkPolicy {
  readonly ingress?: readonly Pod[];
  readonly egress?: readonly Pod[];
  /** The ClusterIPs in front of the `egress` pods, for an engine that works before DNAT. */
  readonly clusterIPs?: readonly PerFamily[];
}

/** Pod addresses are routable on the nodes' network, and masqueraded beyond it. */
export async function routeNatively(node: LabNode, router: Router): Promise<void> {
  await router.ip(...addRoutes(node.podCidrs, node.address));
  await masqueradePods(node, [CLUSTER_CIDRS, LAN]);
}

export async function joinDirectly(node: LabNode, peer: LabNode): Promise<void> {
  await node.ip(...addRoutes(peer.podCidrs, peer.address));
}

export function masqueradePods(node: LabNode, except: readonly PerFamily[]): Promise<void> {
  return addSourceNat(
    node,
    forBothFamilies((ip, family) => {
      const exempt = except.map((cidrs) => cidrs[family]).join(', ');
      return `${ip} saddr ${CLUSTER_CIDRS[family]} ${ip} daddr != { ${exempt} } masquerade`;
    }),
  );
}

/** The rules come after kube-proxy's, as a CNI's do. All of a style's rules are in `inet cni`. */
export function addSourceNat(node: LabNode, rules: string): Promise<void> {
  return node.nft(`
    table inet cni {
      chain postrouting {
        type nat hook postrouting priority 101
        ${rules}
      }
    }`);
}
