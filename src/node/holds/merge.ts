// Makes few holds of many. The result never covers fewer flows.
import { ALL_TRAFFIC, type Hold } from '../../datapath/fastpath/holds.ts';
import { FAST_HOLDS } from '../../datapath/maps/layout.gen.ts';

/** Makes one hold of those that differ only in traffic, family or protocol. */
export class MergedHolds {
  readonly #holds = new Map<string, Hold>();

  add(hold: Hold): void {
    const { cause, address, ports, device } = hold;
    const key = [cause, address?.bits, address?.mask, ports, device].join('\0');
    const other = this.#holds.get(key);
    this.#holds.set(key, other ? union(other, hold) : hold);
  }

  /** No more than the programs have room for. */
  fitted(): Hold[] {
    return fit([...this.#holds.values()]);
  }
}

function union(a: Hold, b: Hold): Hold {
  return {
    ...a,
    traffic: ALL_TRAFFIC.filter((each) => a.traffic.includes(each) || b.traffic.includes(each)),
    family: a.family === b.family ? a.family : undefined,
    protocol: a.protocol === b.protocol ? a.protocol : undefined,
  };
}

/** Widens the largest group of holds to one hold for all its traffic, until they fit. */
function fit(holds: Hold[]): Hold[] {
  if (holds.length <= FAST_HOLDS) return holds;
  const groups = new Map<string, Hold[]>();
  for (const hold of holds) {
    const key = [hold.reason, hold.traffic].join();
    const group = groups.get(key) ?? [];
    groups.set(key, group);
    group.push(hold);
  }
  const [largest = [], ...others] = [...groups.values()].sort((a, b) => b.length - a.length);
  const { reason, cause, traffic, family, protocol } = largest.reduce(union);
  const widened = {
    reason,
    cause: `${largest.length} such as ${cause}`,
    traffic,
    family,
    protocol,
  };
  return fit([widened, ...others.flat()]);
}
