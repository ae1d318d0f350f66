// Reads a flow table as bytes, since it may be too large to decode, or of an earlier layout.
import type { BpfMap } from '../bpf/map.ts';
import { flowCodec, Role } from './layout.gen.ts';

const [ROLE_OFFSET] = flowCodec.fields.role;

/** A flow's bytes, from which a reader decodes no more than it needs. */
export interface StoredFlow {
  readonly key: Buffer;
  readonly value: Buffer;
}

/** Each flow once, without the links that lead to it, a batch at a time. */
export async function* storedFlows(flows: BpfMap): AsyncGenerator<StoredFlow[]> {
  const { keySize, valueSize } = flows.info;
  for await (const { keys, values } of flows.batches()) {
    const owners = [];
    for (let keyAt = 0, valueAt = 0; keyAt < keys.length; keyAt += keySize, valueAt += valueSize) {
      if (values[valueAt + ROLE_OFFSET] !== Role.OWNER) continue;
      owners.push({ key: keys.subarray(keyAt, keyAt + keySize), value: values.subarray(valueAt) });
    }
    yield owners;
  }
}
