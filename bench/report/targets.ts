// The project's targets, judged from the results. Each ratio is taken within one run.
import type { Contender } from '../contenders.ts';
import { figure, median, type Results } from './results.ts';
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

/** These measures' contenders take turns, so their samples are compared turn by turn. */
const IN_TURNS = ['forwarding', 'sockets'];

function samplesOf(results: Results, measure: string, row: string, of: Contender): number[] {
  return results[measure]?.rows[row]?.[of]?.samples ?? [NaN];
}

/** Compares one contender with the best of others. Above 1 means that it does better. */
function comparer(results: Results, measure: string) {
  return (
    row: string,
    own: Contender,
    others: Contender[] = ['iptables', 'nftables'],
    otherRow = row,
  ): number => {
    const mine = samplesOf(results, measure, row, own);
    const leads = others.map((other) => {
      const theirs = samplesOf(results, measure, otherRow, other);
      const ratio = IN_TURNS.includes(measure)
        ? median(mine.map((sample, turn) => sample / (theirs[turn] ?? NaN)))
        : median(mine) / median(theirs);
      return row.endsWith('/s') ? ratio : 1 / ratio;
    });
    return Math.min(...leads);
  };
}

function packetTargets(results: Results): Verdict[] {
  const [forwarding, sockets] = [comparer(results, 'forwarding'), comparer(results, 'sockets')];
  const aspects = ['round trip, µs', 'throughput, Gbit/s', 'connections/s'];
  const perAspect = aspects.flatMap((aspect) => {
    const [service, direct] = [
      `routed: pod to ClusterIP, ${aspect}`,
      `routed: pod to pod, ${aspect}`,
    ];
    const name = aspect.replace(/, .*|\/s/, '');
    return [
      judge(
        `Pod to ClusterIP, ${name}: speed against kube-proxy`,
        'at least',
        1,
        sockets(service, 'holdfast'),
      ),
      judge(
        `The same with pod sockets, against no proxy`,
        'at least',
        0.97,
        sockets(service, 'sockets', ['none'], direct),
      ),
      judge(
        `Pod to pod, ${name}: speed against no proxy`,
        'at least',
        0.97,
        sockets(direct, 'holdfast', ['none']),
      ),
    ];
  });
  return [
    judge(
      'CPU per forwarded packet: less than kube-proxy',
      'at least',
      2.2,
      forwarding('routed: forwarded, ns', 'holdfast'),
    ),
    judge('The same with XDP', 'at least', 3.6, forwarding('routed: forwarded, ns', 'xdp')),
    judge(
      'New NodePort connections: against kube-proxy',
      'at least',
      1,
      sockets('routed: NodePort, connections/s', 'holdfast'),
    ),
    ...perAspect,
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
