// A thread that runs packets through the tc programs without pause, as a node would forward them.
import { Buffer } from 'node:buffer';
import { createRequire } from 'node:module';
import { workerData } from 'node:worker_threads';

const { addonFile, ingress, egress, context, frames, rounds, started } = workerData;
const addon = createRequire(import.meta.url)(addonFile);
const run = (program, frame) => addon.programRun(program, frame, Buffer.from(context), 1).data;

Atomics.add(started, 0, 1);
while (Atomics.load(started, 0) < 2);
for (let round = 0; round < rounds; round++) {
  for (const frame of frames) run(egress, run(ingress, Buffer.from(frame)));
}
