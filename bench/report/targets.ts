// The project's targets, judged from the results. Each ratio is taken within one run.
import { comparer, samplesOf } from './compare.ts';
import { figure, median, type Results } from './results.ts';
import { ASPECTS, NAT_MODES, SPEED_TARGETS } from './speed.ts';
import { markdownTable } from './table.ts';

type Verdict = readonly [measure: string, target: string, result: string, met: string];

function judge(
  measure: string,
  bound: 'at least' | 'at most',
  target: number,
  value: number,
  unit = 'x',
): Verdict {
  const goal = `${bound} ${target}${unit}`;
  if (!Number.isFinite(value)) return [measure, goal, 'not measured', ''];
  const met = bound === 'at least' ? value >= target : value <= target;
  const shown = unit === 'x' && value < 10 ? value.toFixed(value < 1.1 ? 3 : 2) : figure(value);
  return [measure, goal, `${shown}${unit}`, met ? 'met' : '**missed**'];
}

/** Against kube-proxy's nftables mode, and for the worse of the two NAT modes. */
function packetTargets(results: Results): Verdict[] {
  const worseMode = (measure: string, row: string): number =>
    Math.min(...NAT_MODES.map((mode) => comparer(results, measure)(row, mode, ['nftables'])));
  const perNetwork = Object.entries(SPEED_TARGETS).flatMap(([network, targets]) =>
    ASPECTS.flatMap(({ title, measure, row, target }) =>
      target
        ? [
            judge(
              `${network}: ${title}`,
              'at least',
              targets[target],
              worseMode(measure, `${network}: ${row}`),
            ),
          ]
        : [],
    ),
  );
  const bystanders = ['round trip, µs', 'throughput, Gbit/s', 'connections/s'].map((aspect) =>
    judge(
      `Pod to pod, ${aspect.replace(/, .*|\/s/, '')}: speed against no proxy`,
      'at least',
      0.98,
      comparer(results, 'sockets')(`routed: pod to pod, ${aspect}`, 'holdfast', ['none']),
    ),
  );
  const xdp = comparer(results, 'forwarding')('routed: from a NodePort, ns', 'xdp', ['nftables']);
  const overflow = comparer(results, 'overflow')(
    'routed: with the fast path, ns',
    'holdfast',
    ['holdfast'],
    'routed: without it, ns',
  );
  return [
    ...perNetwork,
    judge('routed: CPU per packet from a NodePort, with XDP', 'at least', 3.6, xdp),
    ...bystanders,
    judge(
      '100 times more flows than the cache holds: against no fast path',
      'at least',
      0.95,
      overflow,
    ),
  ];
}

function syncTargets(results: Results): Verdict[] {
  const sync = comparer(results, 'sync');
  const large = (row: string): string => `10,000 Services: ${row}`;
  const own = (row: string): number => median(samplesOf(results, 'sync', large(row), 'holdfast'));
  const [change, start, peak] = ['endpoint change, ms', 'cold start, ms', 'process peak, MiB'];
  const growth = 1 / sync(large(change), 'holdfast', ['holdfast'], `100 Services: ${change}`);
  const [maps, busyPeak] = [own('all maps, MiB'), own('process peak after all these, MiB')];
  return [
    judge(
      'Endpoint change at 1,000 Services: less than kube-proxy',
      'at least',
      10,
      sync(`1,000 Services: ${change}`, 'holdfast'),
    ),
    judge('Endpoint change at 10,000: against its own at 100', 'at most', 1.5, growth),
    judge(
      'Cold start at 10,000: less than kube-proxy',
      'at least',
      25,
      sync(large(start), 'holdfast'),
    ),
    judge(
      'The same, against downloading the lists',
      'at most',
      2,
      1 / sync(large(start), 'holdfast', ['none']),
    ),
    judge('Restart with nothing changed', 'at most', 0, own('restart, writes'), ' writes'),
    judge('Agent’s peak memory at 10,000, bursts included', 'at most', 150, busyPeak, ' MiB'),
    judge('The same with the maps', 'at most', 196, busyPeak + maps, ' MiB'),
    judge(
      'Agent and maps, against kube-proxy’s process alone',
      'at most',
      0.5,
      (own(peak) + maps) / (own(peak) * sync(large(peak), 'holdfast')),
    ),
  ];
}

export function targetsOf(results: Results): string {
  return markdownTable(
    ['Measure', 'Target', 'Result', 'Verdict'],
    [...packetTargets(results), ...syncTargets(results)],
  );
}
