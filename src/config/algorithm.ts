import type { Algorithm } from './agent-config.ts';
import type { AgentOptions } from './agent-flags.ts';

/** Weights apply under every algorithm, so IPVS's weighted schedulers need none of their own. */
const EQUIVALENTS = new Map<string, Algorithm>([
  ['', 'round-robin'],
  ['rr', 'round-robin'],
  ['wrr', 'round-robin'],
  ['lc', 'least-connection'],
  ['wlc', 'least-connection'],
  ['sh', 'source-hash'],
  ['mh', 'maglev'],
]);
const GO_BY_LOAD = ['sed', 'nq', 'lblc', 'lblcr', 'ovf', 'twos'];

/** The algorithm of Services that name none, and what the operator should hear about the choice. */
export function algorithmOf(options: AgentOptions): { algorithm: Algorithm; warning?: string } {
  const scheduler = options['ipvs-scheduler'];
  const named = `The IPVS scheduler ${JSON.stringify(scheduler)}`;
  if (options.algorithm !== undefined || options['proxy-mode'] !== 'ipvs') {
    const algorithm = options.algorithm ?? 'random';
    if (scheduler === '') return { algorithm };
    const why = options.algorithm ? 'gives way to --algorithm' : 'applies only in ipvs mode';
    return { algorithm, warning: `${named} ${why}: using ${algorithm}` };
  }

  const equivalent = EQUIVALENTS.get(scheduler);
  if (equivalent) return { algorithm: equivalent };
  const algorithm = nearestTo(scheduler);
  return { algorithm, warning: `${named} has no equivalent: using ${algorithm}` };
}

function nearestTo(scheduler: string): Algorithm {
  if (GO_BY_LOAD.includes(scheduler)) return 'least-connection';
  return scheduler === 'dh' ? 'source-hash' : 'round-robin';
}
