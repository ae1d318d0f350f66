import { setTimeout as sleep } from 'node:timers/promises';
import type { Outcome, Verdict } from '../traffic/types.ts';
import { addressOwners, type Case, type Scene } from './scene.ts';

/** An outcome as it can be compared: ports left out, and the source named after its owner. */
export interface Sighting {
  readonly verdict: Verdict;
  readonly backend?: string;
  readonly source?: string;
}

/** The distinct sightings for each case, by its name. */
export type Observations = ReadonlyMap<string, readonly Sighting[]>;

const LANES = 24;
/** A probe that is slower than this is probably waiting out a drop, and gives up its lane. */
const LANE_HOLD_MS = 20;
/** Long enough for a second SYN: the ICMP error for the first may come too soon to be noticed. */
const SILENCE_MS = 2500;

/**
 * Observes kube-proxy. Silence is believed only when a second probe meets it too, because
 * netfilter now and then loses a new connection to a clash of masquerade ports.
 */
export function observeReference(scene: Scene, cases: readonly Case[]): Promise<Observations> {
  return observe(scene, cases, async ({ from, target }) => {
    const probe = (): Promise<Outcome> => from.probe(target, { timeoutMs: SILENCE_MS });
    const first = probe();
    const outcome = (await Promise.race([first, sleep(300)])) ?? (await probe());
    return outcome.verdict === 'dropped' ? first : outcome;
  });
}

/** Observes Holdfast. It gets no second try, but plenty of time wherever a reply is due. */
export function observeCandidate(
  scene: Scene,
  cases: readonly Case[],
  reference: Observations,
): Promise<Observations> {
  return observe(scene, cases, ({ name, from, target }) => {
    const silent = reference.get(name)?.every(({ verdict }) => verdict === 'dropped');
    return from.probe(target, silent ? { timeoutMs: SILENCE_MS } : {});
  });
}

async function observe(
  scene: Scene,
  cases: readonly Case[],
  probe: (each: Case) => Promise<Outcome>,
): Promise<Observations> {
  const owners = await addressOwners(scene);
  const sight = async (each: Case): Promise<[string, Sighting[]]> => {
    const seen = new Map<string, Sighting>();
    for (let count = 0; count < each.probes; count++) {
      const { verdict, backend, source } = await probe(each);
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
