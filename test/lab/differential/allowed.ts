import type { Sighting } from './observe.ts';
import type { Case, Scene } from './scene.ts';

export interface Difference extends Case {
  readonly scene: Scene;
  readonly kubeProxy: Sighting;
  readonly holdfast: Sighting;
}

/** The only ways in which Holdfast may differ from kube-proxy. */
export const ALLOWED_DIFFERENCES = [
  refusesNodeWithoutEndpoints,
  ignoresUnservedLoopback,
  answersWithinBridge,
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
