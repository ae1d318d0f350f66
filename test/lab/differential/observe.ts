import { setTimeout as sleep } from 'node:timers/promises';
import type { Verdict } from '../traffic/types.ts';
import { addressOwners, type Case, type Scene } from './scene.ts';

/** An outcome as it can be compared: ports left out, and the source named after its owner. */
export interface Sighting {
  readonly verdict: Verdict;
  readonly backend?: string;
  readonly source?: string;
}

/** The distinct sightings for each case, by its name. */
export type Observations = ReadonlyMap<string, readonly Sighting[]>;

/** How long to wait for a reply that is due. */
export const PATIENT_MS = 20_000;
const LANES = 24;
/** A probe that is slower than this is probably waiting out a drop, and gives up its lane. */
const LANE_HOLD_MS = 100;

/** Probes each case, a few at a time. */
export async function observe(
  scene: Scene,
  cases: readonly Case[],
  timeoutOf: (each: Case) => number,
): Promise<Observations> {
  const owners = await addressOwners(scene);
  const sight = async (each: Case): Promise<[string, Sighting[]]> => {
    const seen = new Map<string, Sighting>();
    for (let count = 0; count < each.probes; count++) {
      // Once one probe has been answered, a reply is due to the others.
      const timeoutMs = count === 0 ? timeoutOf(each) : PATIENT_MS;
      const options = { ...each.socket, timeoutMs };
      const { verdict, backend, source } = await each.from.probe(each.target, options);
      const sighting = { verdict, backend, source: source && (owners.get(source) ?? source) };
      seen.set(describe(sighting), sighting);
      if (verdict !== 'answered') break;
    }
    return [each.name, [...seen.values()]];
  };

  const queue = cases.values();
  const results: Promise<[string, Sighting[]]>[] = [];
  const lane = async (): Promise<void> => {
    for (const each of queue) {
      const result = sight(each);
      results.push(result);
      await Promise.race([result, sleep(LANE_HOLD_MS * each.probes)]);
    }
  };
  await Promise.all(Array.from({ length: LANES }, lane));
  return new Map(await Promise.all(results));
}

export function describe({ verdict, backend, source }: Sighting): string {
  return verdict === 'answered' ? `${backend} saw ${source}` : verdict;
}
