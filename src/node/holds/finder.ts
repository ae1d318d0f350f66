// Gathers what plan.ts needs. What no event announces is read afresh each time, and the rules are
// walked again only when they or the devices have changed.
import type { DeviceFacts } from '../../datapath/fastpath/devices.ts';
import type { Hold, HoldReason } from '../../datapath/fastpath/holds.ts';
import { readAccounting, readCaptures } from '../observe/listeners.ts';
import { readOpaqueHooks } from '../observe/opaque-hooks.ts';
import type { Table } from '../observe/rules/model.ts';
import { calicoTraitsOf, type HoldFacts, planHolds } from './plan.ts';
import { holdsOfRules } from './rules.ts';
import { deviceFinder } from './scope.ts';

export interface HoldSources extends Pick<DeviceFacts, 'network' | 'tc' | 'hooks'> {
  readonly tables: readonly Table[];
  readonly hooksWithBpf: number;
}

type Walked = Pick<HoldFacts, 'ofRules' | 'calico'>;

export class HoldFinder {
  readonly #despite: readonly HoldReason[];
  #last: { readonly sources: HoldSources; readonly walked: Walked } | undefined;

  constructor(despite: readonly HoldReason[]) {
    this.#despite = despite;
  }

  async find(sources: HoldSources): Promise<Hold[]> {
    const { network, tc, hooks, hooksWithBpf } = sources;
    const last = this.#last;
    const isSame = (['tables', 'network', 'tc'] as const).every(
      (part) => last?.sources[part] === sources[part],
    );
    const walked = last && isSame ? last.walked : await walk(sources);
    this.#last = { sources, walked };
    const xdp = hooks.filter(({ mechanism }) => mechanism === 'xdp');
    const facts: HoldFacts = {
      ...walked,
      network,
      lowers: tc.lowers,
      xdpDevices: new Set(xdp.map(({ target }) => target)),
      opaqueHooks: await readOpaqueHooks(hooksWithBpf),
      captures: readCaptures(),
      accounting: readAccounting(),
    };
    return planHolds(facts, this.#despite);
  }
}

async function walk({ tables, network, tc }: HoldSources): Promise<Walked> {
  const ports = new Set([...tc.vxlans.values()].flatMap((each) => (each.isPlain ? each.port : [])));
  const ofRules = await holdsOfRules(tables, [...ports], deviceFinder(network.interfaces));
  return { ofRules, calico: calicoTraitsOf(tables) };
}
