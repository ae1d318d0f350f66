// Work on the flow table that the agent sets off.
import { HoldfastError } from '../../errors.ts';
import type { LoadedObject } from '../bpf/object.ts';
import { ETHERNET_HEADER } from '../bpf/program.ts';
import { FLOWS_IMPORTED_AT_ONCE, MigrationStep } from '../maps/layout.gen.ts';
import { isLayout1, storedClientTuples } from '../maps/stored-flows.ts';
import { type Tables, tablesOf } from '../maps/table.ts';

export function startExpiry(loaded: LoadedObject): Promise<void> {
  return run(loaded, 'start_expiry');
}

/**
 * Call it once every link points to these programs. It puts them in charge, and brings over the flows
 * that no packet has.
 */
export async function importFlows(
  loaded: LoadedObject,
  meanwhile: () => Promise<void>,
): Promise<void> {
  const { maps } = loaded;
  const migration = tablesOf((name) => maps.get(name)).flow_migration;
  if (migration.get(0)?.step === MigrationStep.DONE) return;
  migration.set(0, { step: MigrationStep.IMPORTING });
  const previous = maps.get('previous_flows') ?? maps.get('layout1_flows');
  for await (const tuples of previous ? storedClientTuples(previous) : []) {
    await runOnFlows(loaded, 'import_flows', tuples);
    await meanwhile();
  }
  migration.set(0, { step: MigrationStep.DONE });
}

/** Takes the client's tuples. A run keeps packets off its CPU, so it is given only a few. */
export async function runOnFlows(
  loaded: LoadedObject,
  program: 'import_flows' | 'cut_flows',
  tuples: readonly Buffer[],
): Promise<void> {
  for (let start = 0; start < tuples.length; start += FLOWS_IMPORTED_AT_ONCE) {
    await run(loaded, program, tuples.slice(start, start + FLOWS_IMPORTED_AT_ONCE));
  }
}

/** Empties the flow table. No packet may be using it. */
export async function clearFlowTable(tables: Tables): Promise<void> {
  const { map } = tables.flows;
  const arrays = [tables.flow_allocator, tables.flow_index, tables.flow_pairs];
  for (const array of isLayout1(map.info) ? [] : arrays) {
    for await (const { keys, values } of array.map.batches()) {
      array.map.update({ keys, values: values.fill(0) });
    }
  }
  for await (const { keys } of map.batches()) map.delete(keys);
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
