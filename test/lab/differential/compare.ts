import { Pod } from '../node.ts';
import { describe, type Observations, type Sighting } from './observe.ts';
import type { Case, Scene } from './scene.ts';

interface Difference extends Case {
  readonly scene: Scene;
  readonly kubeProxy: Sighting;
  readonly holdfast: Sighting;
}

/** The only ways in which Holdfast may differ from kube-proxy. */
const ALLOWED: Readonly<Record<string, (difference: Difference) => boolean>> = {
  'it keeps the client’s address where kube-proxy masquerades': (difference) => {
    const { scene, from, kubeProxy, holdfast } = difference;
    const masqueraded = scene.lab.nodes.some(({ name }) => name === kubeProxy.source);
    // The CNI may still masquerade a pod as its own node.
    const own = [from.name, ...(from instanceof Pod ? [from.node.name] : [])];
    return (
      masqueraded && holdfast.backend === kubeProxy.backend && own.includes(holdfast.source ?? '')
    );
  },
};

/** One line for each case in which the proxies differ in a way that is not allowed. */
export function differences(
  scene: Scene,
  cases: readonly Case[],
  reference: Observations,
  candidate: Observations,
): string[] {
  return cases.flatMap((each) => {
    const [expected = [], actual = []] = [reference.get(each.name), candidate.get(each.name)];
    const agree = (kubeProxy: Sighting, holdfast: Sighting): boolean =>
      describe(kubeProxy) === describe(holdfast) ||
      Object.values(ALLOWED).some((allows) => allows({ ...each, scene, kubeProxy, holdfast }));
    const same =
      expected.every((kubeProxy) => actual.some((holdfast) => agree(kubeProxy, holdfast))) &&
      actual.every((holdfast) => expected.some((kubeProxy) => agree(kubeProxy, holdfast)));
    return same ? [] : [`${each.name}: kube-proxy ${list(expected)}; Holdfast ${list(actual)}`];
  });
}

function list(sightings: readonly Sighting[]): string {
  return sightings.map(describe).sort().join(', ');
}
