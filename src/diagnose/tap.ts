import { closeSync } from 'node:fs';
import { addon } from '../datapath/bpf/addon.ts';
import { recognise } from './packets.ts';
import type { Sighting } from './reports.ts';

const MAX_PACKETS = 1000;

/** Notes each device of this node that a probe or its answer crosses while `during` runs. */
export async function withTap<T>(
  token: number,
  during: () => Promise<T>,
): Promise<[T, Sighting[]]> {
  const tap = addon.tapOpen(token);
  try {
    const result = await during();
    // A retransmission takes the same way, and adds nothing.
    const distinct = new Map<string, Sighting>();
    for (let count = 0; count < MAX_PACKETS; count++) {
      const seen = addon.tapRead(tap);
      if (!seen) break;
      const packet = recognise(seen.packet, token);
      if (!packet) continue;
      const direction = seen.outgoing ? 'out' : 'in';
      const sighting: Sighting = { device: seen.device, direction, ...packet };
      distinct.set(JSON.stringify(sighting), sighting);
    }
    return [result, [...distinct.values()]];
  } finally {
    closeSync(tap);
  }
}
