// A thread that runs packets through a program without pause, and judges where each one went.
import { Buffer } from 'node:buffer';
import { createRequire } from 'node:module';
import { workerData } from 'node:worker_threads';

const { addonFile, program, frames, context, allowed, progress, packets, reply } = workerData;
const addon = createRequire(import.meta.url)(addonFile);
const DESTINATION = 14 + 16;
const TC_NEXT = -1;

const faults = [];
let raced = 0;
let sent = 0;
for (; sent < packets.most && (sent < packets.least || raced < packets.raced); sent++) {
  const { bytes, service } = frames[sent % frames.length];
  const before = Atomics.load(progress, 0);
  const { verdict, data } = addon.programRun(program, Buffer.from(bytes), Buffer.from(context), 1);
  const after = Atomics.load(progress, 0);
  if (after !== before) raced++;

  // While the count stands at n, the tables are passing from state n to state n + 1.
  const backend = data.subarray(DESTINATION, DESTINATION + 4).join('.');
  let known = false;
  for (let state = before; state <= after + 1 && !known; state++) {
    known = allowed[state % allowed.length][service].includes(backend);
  }
  if ((verdict !== TC_NEXT || !known) && faults.length < 10) {
    faults.push({ service, verdict, backend, before, after });
  }
}
reply.postMessage({ sent, raced, faults });
