// Usage: npm run bench -- [--rounds N] [--proxy NAME]... [MEASURE]...
// The proxies take turns in each round, so that a change in the machine's mood hits all alike.
import { parseArgs } from 'node:util';
import { forwarding } from './forwarding/index.ts';
import { type Contender, CONTENDERS, type Measure } from './measure.ts';
import { report, type Samples } from './report.ts';

const MEASURES: Readonly<Record<string, Measure>> = { forwarding };

async function compare(
  measure: Measure,
  contenders: Contender[],
  rounds: number,
): Promise<Samples> {
  const samples = new Map(contenders.map((contender) => [contender, [] as number[]]));
  const sampler = await measure.start();
  for (let round = 1; round <= rounds; round++) {
    console.error(`${measure.title}, round ${round} of ${rounds}`);
    await sampler.beginRound();
    for (const [contender, values] of samples) {
      const value = await sampler.sample(contender);
      console.error(`  ${contender.name}: ${value.toFixed(0)} ${measure.unit}`);
      values.push(value);
    }
  }
  await sampler.stop();
  return samples;
}

/** Those named, or all when none is. */
function choose<T>(choices: Readonly<Record<string, T>>, names: readonly string[] = []): T[] {
  if (names.length === 0) return Object.values(choices);
  const known = Object.keys(choices).join(', ');
  return names.map((name) => choices[name] ?? refuse(`${name} is not one of ${known}`));
}

function refuse(message: string): never {
  console.error(message);
  process.exit(2);
}

const { values, positionals } = parseArgs({
  options: { rounds: { type: 'string', default: '3' }, proxy: { type: 'string', multiple: true } },
  allowPositionals: true,
});
if (!/^[1-9]\d?$/.test(values.rounds)) refuse('--rounds must be between 1 and 99');
const contenders = choose(Object.fromEntries(CONTENDERS.map((c) => [c.name, c])), values.proxy);

for (const measure of choose(MEASURES, positionals)) {
  console.log(`\n${report(measure, await compare(measure, contenders, Number(values.rounds)))}`);
}
