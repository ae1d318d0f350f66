import { setTimeout as sleep } from 'node:timers/promises';
import { exists, namesIn, PinFolder } from '../../src/datapath/bpf/pins.ts';
import type { LabNode } from '../../test/lab/node.ts';

const CAP_MS = 10_000;
/** Chosen in advance, so that the pin's name is known without asking the kernel. */
let nextIndex = 10_000;

/**
 * Milliseconds from a veth coming up until its ingress program, the last to be attached, is pinned.
 * The socket hooks may serve a pod's TCP before that; this is when all of its traffic is served.
 */
export async function timeToHook(node: LabNode): Promise<number> {
  const { links } = new PinFolder(node.holdfast.bpfRoot);
  const mechanism = namesIn(links).some((name) => name.startsWith('tcx')) ? 'tcx' : 'clsact';
  const index = nextIndex++;
  await node.ip(`link add new${index} index ${index} up type veth peer name new${index} netns 1`);
  const start = performance.now();
  while (!exists(`${links}/${mechanism}-ingress-${index}`)) {
    if (performance.now() - start > CAP_MS) throw new Error(`new${index} was never hooked`);
    await sleep(1);
  }
  const elapsed = performance.now() - start;
  await node.ip(`link delete new${index}`);
  return elapsed;
}
