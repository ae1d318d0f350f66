// Attaches aws-policy.bpf.c to a pod's device, where and as the EKS network policy agent would.
import { join } from 'node:path';
import { addressBytes } from '../../../src/net/address.ts';
import { both } from '../addresses.ts';
import { mountBpffs } from '../namespace.ts';
import type { NetworkPolicy } from '../networks/style.ts';
import type { Pod } from '../node.ts';
import { run } from '../process.ts';
import { PROJECT_ROOT, scratchDirectory } from '../sandbox.ts';

const EVERYONE = prefixKey('::', 0);
let compiled: Promise<string> | undefined;

export async function attachPolicyFilters(pod: Pod, policy: NetworkPolicy): Promise<void> {
  const { node, device } = pod;
  const pins = join(await mountBpffs(), 'policy');
  await run(['bpftool', 'prog', 'loadall', await (compiled ??= compile()), pins, 'pinmaps', pins]);

  for (const direction of ['ingress', 'egress'] as const) {
    const peers = policy[direction];
    // The pod's own node is always allowed.
    const addresses = [node, ...(peers ?? [])].map(({ address }) => address);
    if (direction === 'egress') addresses.push(...(policy.clusterIPs ?? []));
    const keys = peers ? addresses.flatMap(both).map((each) => prefixKey(each, 128)) : [EVERYONE];
    for (const key of keys) {
      const map = ['pinned', join(pins, direction)];
      await run(['bpftool', 'map', 'update', ...map, 'key', ...key, 'value', '1']);
    }
  }

  const filter = (hook: string, program: string): string =>
    `filter replace dev ${device} ${hook} priority 1 handle 1 bpf da pinned ${join(pins, program)}`;
  await node.run(['tc', '-batch', '-'], {
    input: [
      `qdisc replace dev ${device} clsact`,
      filter('ingress', 'from_pod'),
      filter('egress', 'to_pod'),
      '',
    ].join('\n'),
  });
}

/** A `struct prefix`, byte by byte as bpftool takes it. */
function prefixKey(address: string, length: number): string[] {
  const header = new Uint8Array(Uint32Array.of(length).buffer);
  return [...header, ...addressBytes(address)].map(String);
}

async function compile(): Promise<string> {
  const source = join(PROJECT_ROOT, 'test/lab/cnis/aws-policy.bpf.c');
  const object = join(scratchDirectory('aws-policy'), 'policy.bpf.o');
  const headers = `/usr/include/${(await run(['g++', '-print-multiarch'])).trim()}`;
  const flags = '-target bpf -O2 -g -Wall -Wextra -Werror'.split(' ');
  await run(['clang-19', ...flags, '-idirafter', headers, '-c', source, '-o', object]);
  return object;
}
