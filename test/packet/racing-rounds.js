// A thread that runs one packet at the start of each round, and counts those that were changed.
import { Buffer } from 'node:buffer';
import { createRequire } from 'node:module';
import { workerData } from 'node:worker_threads';

const { addonFile, program, context, frame, started, finished, changed } = workerData;
const addon = createRequire(import.meta.url)(addonFile);
const packet = Buffer.from(frame);
const given = Buffer.from(context);

for (let round = 1; ; round++) {
  Atomics.store(finished, 0, round - 1);
  while (Atomics.load(started, 0) < round);
  if (!addon.programRun(program, packet, given, 1).data.equals(packet)) Atomics.add(changed, 0, 1);
}
