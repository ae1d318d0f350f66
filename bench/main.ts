// Usage: npm run bench -- [--rounds N] [--cap SECONDS] [--network NAME]... [--proxy NAME]...
//                         [--publish] [MEASURE]...
import { availableParallelism, cpus, release } from 'node:os';
import { parseArgs } from 'node:util';
import { NETWORKS, PROJECT_ROOT, run } from '../test/lab/index.ts';
import { commands } from './commands.ts';
import { type Contender, CONTENDERS } from './contenders.ts';
import { netfilter } from './control/netfilter.ts';
import { changes, scale } from './control/scale.ts';
import { sync } from './control/sync.ts';
import { deadBackend } from './dead-backend.ts';
import { directReturn } from './forwarding/direct-return.ts';
import { flows } from './forwarding/flows.ts';
import { forwarding } from './forwarding/index.ts';
import { overflow } from './forwarding/overflow.ts';
import type { Measure, Session } from './measure.ts';
import { publish } from './report/publish.ts';
import { figure, loadResults, type Results, type Run, saveResults } from './report/results.ts';
import { speedOf } from './report/speed.ts';
import { tableOf } from './report/table.ts';
import { targetsOf } from './report/targets.ts';
import { crowded, sockets } from './sockets/index.ts';

const MEASURES = {
  forwarding,
  'direct-return': directReturn,
  sockets,
  crowded,
  overflow,
  sync,
  scale,
  changes,
  netfilter,
  flows,
  'dead-backend': deadBackend,
  commands,
  // Last, and loaded only then: it gives the sandbox devices and routes of its own.
  programs: async (session) => (await import('./programs.ts')).programs(session),
} satisfies Record<string, Measure>;

function refuse(message: string): never {
  console.error(message);
  process.exit(2);
}

/** Those named, in the order of `known`; or all, when none is. */
function choose<T extends string>(known: readonly T[], names: readonly string[] = []): T[] {
  const unknown = names.find((name) => !known.includes(name as T));
  if (unknown !== undefined) refuse(`${unknown} is not one of ${known.join(', ')}`);
  return known.filter((name) => names.length === 0 || names.includes(name));
}

function count(flag: string, text: string): number {
  return /^[1-9]\d{0,2}$/.test(text) ? Number(text) : refuse(`${flag} must be from 1 to 999`);
}

async function describeMachine(): Promise<string> {
  const version = async (program: string): Promise<string | undefined> =>
    /v(\d+\.\d+\.\d+)/.exec(await run([program, '--version']))?.[1];
  const tools = ['kube-proxy', 'nft', 'iptables'].map(
    async (tool) => `${tool} ${await version(tool)}`,
  );
  const linux = /^\d+\.\d+/.exec(release())?.[0];
  const hardware = `${cpus()[0]?.model}, ${availableParallelism()} cores`;
  const commit = await run(['git', '-C', PROJECT_ROOT, 'describe', '--always', '--exclude=*']);
  return `Commit ${commit.trim()}, ${hardware}, Linux ${linux}, Node ${process.versions.node}, ${(await Promise.all(tools)).join(', ')}.`;
}

const { values, positionals } = parseArgs({
  options: {
    rounds: { type: 'string', default: '3' },
    cap: { type: 'string', default: '150' },
    network: {
      type: 'string',
      multiple: true,
      default: ['routed', 'calico', 'flannel', 'calico-vxlan', 'tun'],
    },
    proxy: { type: 'string', multiple: true },
    publish: { type: 'boolean' },
  },
  allowPositionals: true,
});
const contenders = choose(Object.keys(CONTENDERS) as Contender[], values.proxy);
const settings: Omit<Session, 'record'> = {
  rounds: count('--rounds', values.rounds),
  capSeconds: count('--cap', values.cap),
  networks: choose(NETWORKS, values.network),
  among: (...all) => all.filter((contender) => contenders.includes(contender)),
};
const machine = await describeMachine();
const measured: Results = {};

for (const name of choose(Object.keys(MEASURES) as (keyof typeof MEASURES)[], positionals)) {
  const result: Run = { machine, rows: {} };
  const record: Session['record'] = (row, contender, value, capped) => {
    const cell = ((result.rows[row] ??= {})[contender] ??= { samples: [] });
    if (cell.samples.length === 0) console.error(`  ${row}: ${contender} ${figure(value)}`);
    cell.samples.push(Number.isInteger(value) ? value : Number(value.toPrecision(4)));
    if (capped) cell.capped = true;
  };
  console.error(name);
  await MEASURES[name]({ ...settings, record });
  console.log(`\n## ${name}\n\n${tableOf(result)}\n\n${machine}\n`);
  const speed = speedOf({ [name]: result });
  if (name === 'sockets' || name === 'forwarding')
    console.log(`Speed against kube-proxy nftables:\n\n${speed}\n`);
  if (name === 'sockets')
    console.log(`Against 0.2.0:\n\n${speedOf({ sockets: result }, 'holdfast', 'released')}\n`);
  measured[name] = result;
  if (!values.publish) continue;
  const results = { ...loadResults(), [name]: result };
  saveResults(results);
  publish(results);
}
console.log(`## Targets\n\n${targetsOf(measured)}`);
