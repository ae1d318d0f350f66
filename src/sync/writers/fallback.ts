// Which backends stand in the slots that the table's fallback picks among at random.
import { FALLBACK_BACKENDS } from '../../datapath/maps/layout.gen.ts';
import type { Backend } from '../../model/endpoints.ts';
import { hash, sum, turnsFor } from '../../model/schedule-tables.ts';

type Candidate = Pick<Backend, 'address' | 'port' | 'weight'>;

/** The only way for rules to keep a client with one backend is to know no other. */
export function stickySlot<T extends Candidate>(backends: readonly T[], seed: number): T[] {
  return ranked(backends, seed).slice(0, 1);
}

/**
 * Each backend gets slots in proportion to its weight, to the nearest slot up or down. The seed
 * decides which way, so over many nodes the shares are exact.
 */
export function weightedSlots<T extends Candidate>(backends: readonly T[], seed: number): T[] {
  const order = ranked(backends, seed);
  const turns = turnsFor(order.map(({ weight = 1 }) => weight));
  const total = sum(turns);
  if (total === order.length) return order.slice(0, FALLBACK_BACKENDS);

  const step = Math.max(1, total / FALLBACK_BACKENDS);
  let [next, end] = [step * fractionOf(`offset ${seed}`), 0];
  const slots: T[] = [];
  for (const [index, backend] of order.entries()) {
    for (end += turns[index] ?? 0; next < end; next += step) slots.push(backend);
  }
  return slots;
}

/** By weighted rendezvous hashing, so that the first few seldom change with the set. */
function ranked<T extends Candidate>(backends: readonly T[], seed: number): T[] {
  const rankOf = ({ address, port, weight = 1 }: T): number =>
    -Math.log(fractionOf(`${seed} ${address} ${port}`)) / weight;
  return backends
    .map((backend) => ({ backend, rank: rankOf(backend) }))
    .sort((a, b) => a.rank - b.rank)
    .map(({ backend }) => backend);
}

/** Strictly between 0 and 1. */
function fractionOf(text: string): number {
  return (hash(text) + 0.5) / 2 ** 32;
}
