// Seeded random cluster states, which mix the features that the table takes one at a time.
import fc from 'fast-check';
import { both, CLUSTER_CIDRS, LAN, WAN } from '../addresses.ts';
import type { ExposeOptions, LabService } from '../service.ts';
import { type Case, caseOf, type Scene } from './scene.ts';
import { DIALS } from './table.ts';

export const ZONES = ['east', 'west'];
const DIALS_PER_SERVICE = 10;
/** For each number of backends, enough probes that missing one is a chance in ten million. */
const PROBES = [1, 1, 25, 43, 61];

/** Under kube-proxy, whether a far pod hears its reply can depend on the backend that is drawn. */
const STEADY_DIALS = DIALS.filter(({ origin }) => origin !== 'far-pod');

const maybe = <T>(value: fc.Arbitrary<T>): fc.Arbitrary<T | undefined> =>
  fc.option(value, { nil: undefined, freq: 3 });
const rarely = <T>(value: fc.Arbitrary<T>): fc.Arbitrary<T | undefined> =>
  fc.oneof({ arbitrary: fc.constant(undefined), weight: 4 }, { arbitrary: value, weight: 1 });

const policy = fc.constantFrom('Cluster', 'Local');
const conditions = fc.oneof(
  fc.constant({ ready: true }),
  fc.constant({ ready: false, serving: true, terminating: true }),
  fc.record({
    ready: maybe(fc.boolean()),
    serving: maybe(fc.boolean()),
    terminating: maybe(fc.boolean()),
  }),
);

function backendsIn(scene: Scene): fc.Arbitrary<ExposeOptions['backends']> {
  const hintAt = (names: string[]): fc.Arbitrary<{ name: string }[]> =>
    fc.subarray(names, { minLength: 1 }).map((some) => some.map((name) => ({ name })));
  const [forZones, forNodes] = [hintAt(ZONES), hintAt(scene.lab.nodes.map(({ name }) => name))];
  // Hints count only when every ready endpoint has them, so their kind is drawn for the Service.
  const hintKinds = [
    fc.constant(undefined),
    fc.record({ forZones }),
    fc.record({ forZones, forNodes }),
  ];
  const hosts = fc.subarray(Object.values(scene.backends), { maxLength: PROBES.length - 1 });
  return fc
    .tuple(hosts, fc.constantFrom(...hintKinds, maybe(fc.record({ forZones }))))
    .chain(([some, hints]) =>
      fc.tuple(...some.map((host) => fc.record({ host: fc.constant(host), conditions, hints }))),
    );
}

function optionsFor(scene: Scene, service: LabService): fc.Arbitrary<ExposeOptions> {
  const ranges = fc.subarray([...[WAN, LAN, CLUSTER_CIDRS].flatMap(both), '0.0.0.0/0']);
  const ingress = fc
    .constantFrom('VIP', 'VIP', 'VIP', 'Proxy')
    .map((ipMode) => both(service.loadBalancerIPs).map((ip) => ({ ip, ipMode })));
  const ignored = fc.constant({ 'service.kubernetes.io/service-proxy-name': 'another' });
  const common = {
    backends: backendsIn(scene),
    internalTrafficPolicy: policy,
    labels: rarely(rarely(ignored)),
  };
  // An update keeps what it does not mention, so the types with fewer fields must clear the rest.
  const none = fc.constant(undefined);
  const unbalanced = { ...common, ingress: none, loadBalancerSourceRanges: none };
  const type = fc.constant;
  return fc.oneof(
    fc.record({ ...unbalanced, type: type('ClusterIP'), externalTrafficPolicy: none }),
    fc.record({ ...unbalanced, type: type('NodePort'), externalTrafficPolicy: policy }),
    {
      weight: 4,
      arbitrary: fc.record({
        ...common,
        type: type('LoadBalancer'),
        externalTrafficPolicy: policy,
        ingress,
        loadBalancerSourceRanges: maybe(ranges),
      }),
    },
  );
}

export interface RandomState {
  readonly cases: readonly Case[];
  /** Changes the Services to this state, and waits for the proxies. */
  apply(): Promise<void>;
}

export function randomState(
  scene: Scene,
  services: readonly LabService[],
  seed: number,
): RandomState {
  const size = { minLength: DIALS_PER_SERVICE, maxLength: DIALS_PER_SERVICE };
  const plan = (service: LabService) =>
    fc.record({
      service: fc.constant(service),
      options: optionsFor(scene, service),
      dials: fc.shuffledSubarray(STEADY_DIALS, size),
    });
  const [plans = []] = fc.sample(fc.tuple(...services.map(plan)), {
    seed,
    numRuns: 1,
    unbiased: true,
  });
  return {
    cases: plans.flatMap(({ service, options, dials }) =>
      dials.map((dial) => caseOf(scene, service, dial, PROBES[options.backends?.length ?? 0])),
    ),
    async apply() {
      await Promise.all(plans.map(({ service, options }) => service.update(options)));
    },
  };
}
