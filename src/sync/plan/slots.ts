import type { Backend } from '../../model/proxied-port.ts';
import type { Address } from '../../net/address.ts';
import { type Content, isWhole } from './entries.ts';

/**
 * The slots to write so that the first `wanted.length` hold each wanted backend once. A backend that
 * already has one of those slots keeps it, so the cost follows the change and not the set's size.
 * The rest, whether new or from the tail that is about to be cut off, fill the holes.
 */
export function slotsToFill(
  cached: readonly Content<Backend>[],
  wanted: readonly Backend[],
): [index: number, backend: Backend][] {
  // Keyed in two steps, since joining address and port would cost more than all the rest.
  const unplaced = new Map<number, Map<Address, Backend>>();
  for (const backend of wanted) {
    const onPort = unplaced.get(backend.port) ?? new Map<Address, Backend>();
    unplaced.set(backend.port, onPort.set(backend.address, backend));
  }
  const keepsSlot = (occupant: Backend): boolean => {
    const onPort = unplaced.get(occupant.port);
    if (occupant.weight !== undefined) return false;
    return (
      onPort?.get(occupant.address)?.onNode === occupant.onNode && onPort.delete(occupant.address)
    );
  };

  const holes: number[] = [];
  for (let index = 0; index < wanted.length; index++) {
    const occupant = cached[index];
    if (!isWhole(occupant) || !keepsSlot(occupant)) holes.push(index);
  }
  const incoming = [...unplaced.values()].flatMap((onPort) => [...onPort.values()]);
  return incoming.map((backend, nth) => [holes[nth] as number, backend]);
}
