// The headline: speed against kube-proxy, on each network.
import type { Contender } from '../contenders.ts';
import { comparer } from './compare.ts';
import type { Results } from './results.ts';
import { markdownTable } from './table.ts';

const NETWORKS = ['routed', 'calico', 'flannel', 'calico-vxlan', 'tun'];

interface Aspect {
  readonly title: string;
  readonly measure: string;
  readonly row: string;
  /** One for each network but the last. */
  readonly targets?: readonly number[];
}

const sockets = (title: string, row: string, ...targets: number[]): Aspect => ({
  title,
  measure: 'sockets',
  row,
  targets,
});
const service = (title: string, row: string, ...targets: number[]): Aspect =>
  sockets(title, `pod to ClusterIP, ${row}`, ...targets);
const path = (name: string, roundTrips: number[], connections: number[]): Aspect[] => {
  const title = name.replace(/^./, (letter) => letter.toUpperCase());
  return [
    sockets(`${title}: round trips`, `${name}, round trip, µs`, ...roundTrips),
    sockets(`${title}: connections`, `${name}, connections/s`, ...connections),
  ];
};
const packets = (from: string): Aspect => ({
  title: `CPU per packet from a ${from}`,
  measure: 'forwarding',
  row: `from a ${from}, ns`,
  targets: [2.2, 3, 4, 4],
});

const ASPECTS: readonly Aspect[] = [
  service('Round trips', 'round trip, µs', 1.25, 1.5, 1.85, 1.85),
  service('Stream', 'throughput, Gbit/s', 1.08, 1.15, 1.25, 1.25),
  service('New connections', 'connections/s', 1.08, 1.2, 1.58, 1.6),
  service('With 4 KiB each way', '4 KiB exchanges/s', 1.08, 1.2, 1.55, 1.58),
  service('One UDP query', 'UDP queries/s', 0.98, 1.02, 1.38, 1.23),
  service('Redis', 'Redis GETs/s'),
  service('nginx, no keep-alive', 'nginx requests/s'),
  service('CoreDNS', 'CoreDNS queries/s'),
  ...path('pod to pod', [1.25, 1.5, 1.8, 2], [1.1, 1.24, 1.62, 1.63]),
  ...path('pod to outside', [1.15, 1.28, 1.22, 1.3], [0.99, 1.02, 1.02, 1.02]),
  ...path('node to ClusterIP', [1.08, 1.2, 1.44, 1.52], [0.98, 1.05, 1.38, 1.37]),
  ...path('same node', [1.2, 1.4, 1.27, 1.38], [1.05, 1.15, 1.1, 1.15]),
  packets('pod'),
  packets('NodePort'),
];

const times = (ratio: number): string => (Number.isFinite(ratio) ? `${ratio.toFixed(2)}x` : '');

function ratiosOf(results: Results, aspect: Aspect, own: Contender, other: Contender): number[] {
  const compare = comparer(results, aspect.measure);
  return NETWORKS.map((network) => compare(`${network}: ${aspect.row}`, own, [other]));
}

/** Above 1, `own` is faster. */
export function speedOf(
  results: Results,
  own: Contender = 'holdfast',
  other: Contender = 'nftables',
): string {
  const rows = ASPECTS.flatMap((aspect) => {
    const cells = ratiosOf(results, aspect, own, other).map(times);
    return cells.some(Boolean) ? [[aspect.title, ...cells]] : [];
  });
  const isMeasured = (_: string, column: number): boolean => rows.some((row) => row[column]);
  return markdownTable(
    ['Traffic', ...NETWORKS].filter(isMeasured),
    rows.map((row) => row.filter(isMeasured)),
  );
}

export function crowdedSpeedOf(results: Results): string {
  const rows = ASPECTS.flatMap(({ title, row }) => {
    const ratio = comparer(results, 'crowded')(`5,000 Services: ${row}`, 'holdfast', ['iptables']);
    return Number.isFinite(ratio) ? [[title, times(ratio)]] : [];
  });
  return markdownTable(['Traffic', 'Speed'], rows);
}

/** Each traffic target, and the speed of default Holdfast against kube-proxy's nftables mode. */
export function speedTargets(results: Results): [name: string, target: number, speed: number][] {
  return ASPECTS.flatMap((aspect) => {
    const ratios = ratiosOf(results, aspect, 'holdfast', 'nftables');
    return (aspect.targets ?? []).map((target, i): [string, number, number] => [
      `${NETWORKS[i]}: ${aspect.title}`,
      target,
      ratios[i] ?? NaN,
    ]);
  });
}
