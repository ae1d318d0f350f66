// Runs the programs that are attached to nothing.
import { HoldfastError } from '../../errors.ts';
import type { Batch } from '../kernel/addon.ts';
import type { LoadedObject } from '../kernel/object.ts';
import { flowCodec, FLOWS_ADOPTED_AT_ONCE, Role, tupleCodec } from '../maps/layout.gen.ts';
import { PREVIOUS_FLOWS } from './succession.ts';

/** Each is run on a packet, and none is shorter than this. */
const ETHERNET_HEADER = Buffer.alloc(14);
const [ROLE_OFFSET] = flowCodec.fields.role;

export function startExpiry(loaded: LoadedObject): Promise<void> {
  return run(loaded, 'start_expiry');
}

/**
 * Brings over the flows that no packet has touched, and makes the new table the truth.  A run
 * keeps packets off its CPU, which is why it is given only a few flows.
 */
export async function adoptFlows(
  loaded: LoadedObject,
  meanwhile: () => Promise<void>,
): Promise<void> {
  for await (const batch of loaded.maps.get(PREVIOUS_FLOWS)?.batches() ?? []) {
    const owners = ownersIn(batch);
    while (owners.length > 0) {
      await run(loaded, 'adopt_flows', owners.splice(0, FLOWS_ADOPTED_AT_ONCE));
    }
    await meanwhile();
  }
  await run(loaded, 'end_adoption');
}

/** The values may be of an earlier layout, and so shorter than ours. */
function ownersIn({ keys, values }: Batch): Buffer[] {
  const { size } = tupleCodec;
  const length = keys.length / size;
  const stride = values.length / length;
  return Array.from({ length }, (_, nth) => nth)
    .filter((nth) => values[nth * stride + ROLE_OFFSET] === Role.OWNER)
    .map((nth) => keys.subarray(nth * size, (nth + 1) * size));
}

async function run({ programs }: LoadedObject, name: string, data: Buffer[] = []): Promise<void> {
  const result = await programs
    .get(name)
    ?.runInBackground(Buffer.concat([ETHERNET_HEADER, ...data]));
  if (result?.verdict === 0) return;
  throw new HoldfastError(
    'kernel',
    `the program ${name} failed (${result?.verdict ?? 'it is missing'}). What is attached goes ` +
      'on serving. Restart the agent to try again, and report this message if it comes back.',
  );
}
