import type { Sighting } from './observe.ts';
import type { Case, Scene } from './scene.ts';
import type { Row } from './table.ts';

export interface Difference extends Case, Partial<Pick<Row, 'policy' | 'place'>> {
  readonly scene: Scene;
  readonly kubeProxy: Sighting;
  readonly holdfast: Sighting;
}

/** The only ways in which Holdfast may differ from kube-proxy. */
export const ALLOWED_DIFFERENCES = [
  refusesNodeWithoutEndpoints,
  ignoresUnservedLoopback,
  answersWithinBridge,
  failsAheadOfCalico,
];

/** In iptables mode kube-proxy lets these packets out untranslated; in nftables mode it refuses. */
function refusesNodeWithoutEndpoints({
  origin,
  frontend,
  kubeProxy,
  holdfast,
}: Difference): boolean {
  return (
    origin === 'node' &&
    (frontend === 'externalIP' || frontend === 'loadBalancer') &&
    kubeProxy.verdict === 'unreachable' &&
    holdfast.verdict === 'refused'
  );
}

/** kube-proxy's drop for an empty Local set also covers addresses that serve no NodePorts. */
function ignoresUnservedLoopback({ frontend, kubeProxy, holdfast }: Difference): boolean {
  return (
    frontend === 'localhost' && kubeProxy.verdict === 'dropped' && holdfast.verdict === 'refused'
  );
}

/** Without br_netfilter, kube-proxy never sees the reply between two pods on one bridge. */
function answersWithinBridge({ scene, origin, kubeProxy, holdfast }: Difference): boolean {
  return (
    scene.lab.network === 'bridge-no-netfilter' &&
    origin === 'pod' &&
    kubeProxy.verdict === 'dropped' &&
    holdfast.backend === 'local' &&
    holdfast.source === 'pod'
  );
}

/**
 * A Service with no usable endpoint fails either way. In iptables mode Calico's verdict comes before
 * kube-proxy's reject or drop, and so decides how. Holdfast's comes first, as in nftables mode.
 */
function failsAheadOfCalico({ scene, policy, place, kubeProxy, holdfast }: Difference): boolean {
  const noEndpoint =
    place === 'nowhere' || (policy !== 'cluster' && place?.startsWith('local') === false);
  return (
    scene.lab.network.startsWith('calico') &&
    scene.node.kubeProxy.mode === 'iptables' &&
    noEndpoint &&
    kubeProxy.verdict !== 'answered' &&
    holdfast.verdict === (place === 'nowhere' ? 'refused' : 'dropped')
  );
}
