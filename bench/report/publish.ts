// Writes the results into docs/performance.md, between its `<!-- NAME -->` and `<!-- end -->` marks.
import { mkdirSync, readFileSync, writeFileSync } from 'node:fs';
import { chartOf } from './chart.ts';
import type { Results, Row } from './results.ts';
import { tableOf } from './table.ts';
import { crowdedSpeedOf, speedOf } from './speed.ts';

const DOCS = new URL('../../docs/', import.meta.url);
const CHARTS = [
  [
    'forwarding',
    'forwarding',
    'routed: from a NodePort, ns',
    'Node CPU per forwarded NodePort packet, ns',
  ],
  [
    'change',
    'sync',
    '1,000 Services: endpoint change, ms',
    'Endpoint change to first connection, 1,000 Services, ms',
  ],
] as const;

/** The rows of `sync` that an operator would compare proxies by. Holdfast's memory has its maps. */
function controlOf({ sync }: Results): string {
  if (!sync) return 'Not measured.';
  const rows: Record<string, Row> = {};
  for (const [name, row] of Object.entries(sync.rows)) {
    const [size = '', measure = ''] = name.split(': ');
    if (/^(cold start|endpoint change|idle)/.test(measure))
      rows[name] = { ...row, none: undefined };
    if (measure === 'process peak, MiB') {
      const withMaps = ['agent and maps after all these, MiB', 'agent and maps, MiB'].flatMap(
        (own) => sync.rows[`${size}: ${own}`]?.holdfast ?? [],
      );
      rows[`${size}: memory, MiB`] = { ...row, holdfast: withMaps[0] };
    }
  }
  return tableOf({ ...sync, rows });
}

export function publish(results: Results): void {
  const page = new URL('performance.md', DOCS);
  const section = (name: string): string => {
    if (name === 'speed') return speedOf(results);
    if (name === 'control') return controlOf(results);
    if (name === 'stack-speed') return speedOf(results, 'stack');
    if (name === 'crowded') return crowdedSpeedOf(results);
    const run = results[name];
    return run ? tableOf(run) : 'Not measured.';
  };
  // results.json says which commit each measure ran on.
  const machines = new Set(
    Object.values(results).map((run) => run?.machine.replace(/^Commit \S+ /, '')),
  );
  const text = readFileSync(page, 'utf8').replace(
    /<!-- ([a-z-]+) -->.*?<!-- end -->/gs,
    (_, name: string) => {
      const body = name === 'machine' ? [...machines].join('\n\n') : section(name);
      return `<!-- ${name} -->\n\n${body}\n\n<!-- end -->`;
    },
  );
  writeFileSync(page, text);

  mkdirSync(new URL('charts', DOCS), { recursive: true });
  for (const [file, measure, name, title] of CHARTS) {
    const row = results[measure]?.rows[name];
    if (row) writeFileSync(new URL(`charts/${file}.svg`, DOCS), chartOf(title, row));
  }
}
