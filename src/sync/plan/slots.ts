import type { Backend } from '../../model/proxied-port.ts';
import type { Address } from '../../net/address.ts';
import { type Content, isWhole } from './entries.ts';

/**
 * The slots to write so that the first `wanted.length` hold each wanted backend once. A backend that
 * already has one of those slots keeps it, so the cost follows the change and not the set's size.
 * The rest, whether new or from the tail that is about to be cut off, fill the holes.
 */
export function slotsToFill(
  held: readonly Content<Backend>[],
  wanted: readonly Backend[],
): [index: number, backend: Backend][] {
  // Keyed in two steps, since joining address and port would cost more than all the rest.
  const homeless = new Map<number, Map<Address, Backend>>();
  for (const backend of wanted) {
    const onPort = homeless.get(backend.port) ?? new Map<Address, Backend>();
    homeless.set(backend.port, onPort.set(backend.address, backend));
  }
  const settles = (occupant: Backend): boolean => {
    const onPort = homeless.get(occupant.port);
    if (occupant.weight !== undefined) return false;
    return (
      onPort?.get(occupant.address)?.onNode === occupant.onNode && onPort.delete(occupant.address)
    );
  };

  const holes: number[] = [];
  for (let index = 0; index < wanted.length; index++) {
    const occupant = held[index];
    if (!isWhole(occupant) || !settles(occupant)) holes.push(index);
  }
  const arrivals = [...homeless.values()].flatMap((onPort) => [...onPort.values()]);
  return arrivals.map((backend, nth) => [holes[nth] as number, backend]);
}

/** Where the backends of an amended set are. It is only a guess, which is checked before use. */
const PLACES = new WeakMap<object, Map<string, number>>();

/**
 * Like `slotsToFill`, for a set in which `after` takes the place of `before`. It reads only the slots
 * that change, so `held` must be a whole set that has all of `before`, each backend once.
 */
export function slotsToAmend(
  held: readonly Content<Backend>[],
  before: readonly Backend[],
  after: readonly Backend[],
): [index: number, backend: Backend][] {
  const leaving = new Set(before.map(nameOf));
  const arrivals = after.filter((backend) => !leaving.delete(nameOf(backend)));
  const places = placesIn(held, leaving);
  const vacated = new Set([...leaving].map((name) => places.get(name) as number));

  const length = held.length - before.length + after.length;
  const holes = [...vacated].filter((index) => index < length);
  for (let index = held.length; index < length; index++) holes.push(index);
  for (let index = length; index < held.length; index++) {
    if (!vacated.has(index)) arrivals.push(held[index] as Backend);
  }

  for (const name of leaving) places.delete(name);
  return arrivals.map((backend, nth) => {
    const index = holes[nth] as number;
    places.set(nameOf(backend), index);
    return [index, backend];
  });
}

/** A map that is right about each of `names`. */
function placesIn(held: readonly Content<Backend>[], names: Set<string>): Map<string, number> {
  const guess = PLACES.get(held);
  const isRight = (name: string): boolean => {
    const occupant = held[guess?.get(name) ?? held.length];
    return isWhole(occupant) && nameOf(occupant) === name;
  };
  // Full plans move backends without telling it, and would leave it to fill with those long gone.
  if (guess?.size === held.length && [...names].every(isRight)) return guess;
  const places = new Map(held.map((backend, index) => [nameOf(backend as Backend), index]));
  PLACES.set(held, places);
  return places;
}

function nameOf({ address, port, onNode }: Backend): string {
  return `${address} ${port} ${onNode}`;
}
