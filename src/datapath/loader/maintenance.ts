// Runs the programs that are attached to nothing.
import { HoldfastError } from '../../errors.ts';
import type { LoadedObject } from '../bpf/object.ts';
import { FLOWS_ADOPTED_AT_ONCE } from '../maps/layout.gen.ts';
import { storedFlows } from '../maps/stored-flows.ts';
import { PREVIOUS_FLOWS } from './upgrade-plan.ts';

/** Each is run on a packet, and none is shorter than this. */
const ETHERNET_HEADER = Buffer.alloc(14);

export function startExpiry(loaded: LoadedObject): Promise<void> {
  return run(loaded, 'start_expiry');
}

/**
 * Brings over the flows that no packet has touched, and makes the new table the truth. A run
 * keeps packets off its CPU, which is why it is given only a few flows.
 */
export async function adoptFlows(
  loaded: LoadedObject,
  meanwhile: () => Promise<void>,
): Promise<void> {
  const previous = loaded.maps.get(PREVIOUS_FLOWS);
  for await (const flows of previous ? storedFlows(previous) : []) {
    const owners = flows.map(({ key }) => key);
    while (owners.length > 0) {
      await run(loaded, 'adopt_flows', owners.splice(0, FLOWS_ADOPTED_AT_ONCE));
    }
    await meanwhile();
  }
  await run(loaded, 'end_adoption');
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
