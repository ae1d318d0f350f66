// Reads a flow table as bytes, since it may be too large to decode. It may be of layout 1.
import type { BpfMap } from '../bpf/map.ts';
import { type Codec, encode } from './codec.ts';
import {
  type Flow,
  flowCodec,
  FlowFlags,
  layout1FlowCodec,
  LifeBits,
  type Tuple,
  tupleCodec,
} from './layout.gen.ts';

const PAGES_PER_BATCH = 64;
const { fields } = flowCodec;

export function fieldOf<T>(bytes: Buffer, [offset, codec]: readonly [number, Codec<T>]): T {
  return codec.read(bytes, offset);
}

/** Layout 1 has an entry for each tuple. Later layouts have numbered pages of records. */
export function isLayout1({ keySize }: { readonly keySize: number }): boolean {
  return keySize === tupleCodec.size;
}

/** The record of each flow that is not retired, a batch at a time. */
export async function* storedFlows(flows: BpfMap): AsyncGenerator<Buffer[]> {
  if (isLayout1(flows.info)) {
    for await (const batch of layout1Flows(flows)) yield batch.map(convertLayout1);
    return;
  }
  for await (const { values } of flows.batches(PAGES_PER_BATCH)) {
    const records = [];
    for (let at = 0; at < values.length; at += flowCodec.size) {
      const record = values.subarray(at, at + flowCodec.size);
      const isUsed = fieldOf(record, fields.life) & LifeBits.USED;
      if (isUsed && !(fieldOf(record, fields.flags) & FlowFlags.RETIRED)) records.push(record);
    }
    yield records;
  }
}

/** The client's packets as they first meet a hook. */
export function clientTupleOf(record: Buffer): Tuple {
  return {
    source: fieldOf(record, fields.client),
    sourcePort: fieldOf(record, fields.clientPort),
    destination: fieldOf(record, fields.destination),
    destinationPort: fieldOf(record, fields.destinationPort),
    protocol: fieldOf(record, fields.protocol),
    side: fieldOf(record, fields.side),
  };
}

/** The client's tuple of each flow, encoded. */
export async function* storedClientTuples(flows: BpfMap): AsyncGenerator<Buffer[]> {
  if (isLayout1(flows.info)) {
    for await (const batch of layout1Flows(flows)) yield batch.map(({ key }) => key);
    return;
  }
  for await (const batch of storedFlows(flows)) {
    yield batch.map((record) => encode(tupleCodec, clientTupleOf(record)));
  }
}

interface Layout1Entry {
  readonly key: Buffer;
  readonly value: Buffer;
}

async function* layout1Flows(flows: BpfMap): AsyncGenerator<Layout1Entry[]> {
  const { keySize, valueSize } = flows.info;
  for await (const { keys, values } of flows.batches()) {
    const entries = Array.from({ length: keys.length / keySize }, (_, i) => ({
      key: keys.subarray(i * keySize, (i + 1) * keySize),
      value: values.subarray(i * valueSize, (i + 1) * valueSize),
    }));
    yield entries.filter(({ value }) => !fieldOf(value, layout1FlowCodec.fields.isLink));
  }
}

function convertLayout1({ key, value }: Layout1Entry): Buffer {
  const { source, sourcePort, ...rest } = tupleCodec.read(key, 0);
  const { seen, flags, counted, progress, ...same } = layout1FlowCodec.read(value, 0);
  const peers = [0, 2].map((at) => ({ next: progress[at], acknowledged: progress[at + 1] }));
  const flow = {
    ...rest,
    ...same,
    client: source,
    clientPort: sourcePort,
    seen: Number(BigInt.asUintN(32, seen / 1_000_000n)),
    flags: flags | (counted ? FlowFlags.COUNTED : 0),
    peers,
  };
  // Fields that are absent stay zero.
  return encode(flowCodec, flow as unknown as Flow);
}
