// The table of frontend x origin x policy x backend's place x protocol x family.
import type { Family } from '../../../src/net/address.ts';
import { FAMILIES } from '../addresses.ts';
import { TRANSPORTS } from '../traffic/types.ts';
import { type Case, caseOf, type Dial, FRONTENDS, isWorthDialling } from './scene.ts';
import { ORIGINS, type Place, PLACES, type Scene } from './scene.ts';

const POLICIES = {
  cluster: {},
  'external-local': { externalTrafficPolicy: 'Local' },
  'internal-local': { internalTrafficPolicy: 'Local' },
};

export type Policy = keyof typeof POLICIES;

export interface Row extends Case {
  readonly policy: Policy;
  /** Where the Service's only backend is. */
  readonly place: Place | 'nowhere';
}

export const DIALS: readonly Dial[] = ORIGINS.flatMap((origin) =>
  FRONTENDS.flatMap((frontend) =>
    TRANSPORTS.flatMap((protocol) =>
      FAMILIES.map((family) => ({ origin, frontend, protocol, family })),
    ),
  ),
).filter(isWorthDialling);

/** Creates one Service for each policy and place, and returns every way of dialling them. */
export async function exposeTable(
  scene: Scene,
  families: readonly Family[] = FAMILIES,
): Promise<Row[]> {
  const rows = (Object.keys(POLICIES) as Policy[]).flatMap((policy) =>
    [...PLACES, 'nowhere' as const].map(async (place) => {
      const backends = place === 'nowhere' ? [] : [scene.backends[place]];
      const service = await scene.lab.expose(`${policy}-${place}`, {
        backends,
        families,
        ...POLICIES[policy],
      });
      return DIALS.filter(({ family }) => families.includes(family)).map((dial) => ({
        ...caseOf(scene, service, dial),
        policy,
        place,
      }));
    }),
  );
  return (await Promise.all(rows)).flat();
}
