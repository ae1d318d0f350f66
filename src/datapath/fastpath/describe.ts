// Says whether a flow is on the fast path, and why not. It reads only the pins.
import { type Address, joinHostPort } from '../../net/address.ts';
import { nameOf } from '../maps/codec.ts';
import {
  EntryKind,
  fastBucketCodec,
  type FastFlow,
  FastMode,
  Protocol,
  FastPathState,
} from '../maps/layout.gen.ts';
import type { Tables } from '../maps/table.ts';
import type { Endpoint } from '../observe/conversation.ts';
import type { FlowRow } from '../observe/flows.ts';
import { type HoldReport, readHolds } from './holds.ts';

const REASONS: Readonly<Record<string, string>> = {
  off: 'it is turned off by --short-cut=off',
  ipsec: 'the node has an IPsec policy',
  paused: 'the agent has not checked the node in the last second',
  'awaiting-other-direction': 'only one direction is busy, or crosses this node',
  'awaiting-agent': 'the agent has yet to make the conntrack entry liberal',
  'input-device': 'packets arrive on a device with a tc filter, or of a kind that it does not know',
  'output-device': 'packets leave by a device with a tc filter, or of a kind that it does not know',
  'packet-altered': 'the node changes more than addresses, ports and the TTL',
  'not-established': 'conntrack does not take the connection to be established',
  'conntrack-zone': 'the conntrack entry is in a zone, or cannot be looked up',
  'conntrack-helper': 'a conntrack helper, SYN proxy, flowtable or IPVS handles it',
  closing: 'the connection is closing',
};

export interface OnFastPath {
  /** `on`, `quiet` for a flow that is not in the cache, a hold's reason, or a key of `REASONS`. */
  readonly fastPath: string;
  /** The rule, setting or capture that keeps it on the stack. */
  readonly heldBy?: string;
}

type Request = Pick<FlowRow, 'protocol' | 'client' | 'frontend'>;

export async function* withFastPath(
  tables: Tables,
  rows: AsyncIterable<FlowRow>,
): AsyncGenerator<FlowRow & OnFastPath> {
  const view = await FastPathView.read(tables);
  for await (const row of rows) {
    const state = view.stateOf(row);
    const flags = state.fastPath === 'on' ? [...row.flags, 'short-cut'] : row.flags;
    yield Object.assign(row, state, { flags });
  }
}

export class FastPathView {
  /** Why no flow on the node is on the fast path, if that is so. */
  readonly #halt: OnFastPath | undefined;
  readonly #holds: readonly HoldReport[];
  readonly #flows: ReadonlyMap<string, FastFlow>;

  private constructor(
    halt: OnFastPath | undefined,
    flows: readonly FastFlow[] = [],
    holds: readonly HoldReport[] = [],
  ) {
    this.#holds = holds;
    this.#halt = halt;
    // Short flows are gone before anyone could read of them.
    const busy = flows.filter(({ kind }) => kind === EntryKind.BUSY);
    this.#flows = new Map(busy.map((flow) => [nameOfRequest(requestOf(flow.key)), flow]));
  }

  static async read(tables: Tables): Promise<FastPathView> {
    const { mode = FastMode.OFF, checkedUntil = 0n } = tables.fast_settings.get(0) ?? {};
    const holds = readHolds(tables);
    if (mode === FastMode.HELD) return new FastPathView(heldBy(holds[0]));
    if (mode < FastMode.SERVICES) return new FastPathView({ fastPath: nameOf(FastMode, mode) });
    if (checkedUntil < process.hrtime.bigint()) return new FastPathView({ fastPath: 'paused' });

    // Most ways are free, so only the buckets' tags are decoded, and only used ways are read.
    const [offset, tags] = fastBucketCodec.fields.tags;
    const flows = (await tables.fast_overflow.dump()).map(({ value }) => value);
    let index = 0;
    for await (const { values } of tables.fast_buckets.map.batches()) {
      for (let at = offset; at < values.length; at += fastBucketCodec.size) {
        for (const tag of tags.read(values, at)) {
          const flow = tag ? tables.fast_flows.get(index) : undefined;
          if (flow) flows.push(flow);
          index++;
        }
      }
    }
    return new FastPathView(undefined, flows, holds);
  }

  /** Either direction being on it counts. */
  stateOf(request: Request): OnFastPath {
    const flow = this.#flows.get(nameOfRequest(request));
    if (!flow) return this.#halt ?? { fastPath: 'quiet' };
    const { protocol, client, frontend } = requestOf(flow.action.to);
    const answers = this.#flows.get(
      nameOfRequest({ protocol, client: frontend, frontend: client }),
    );
    // A direction that has not been sampled since a hold began still has its old state.
    const held = [flow, answers].find((each) => each?.state === FastPathState.HELD);
    if (held) return heldBy(this.#holds[held.hold]);
    const isOn = [flow, answers].some((each) => each?.state === FastPathState.LEASED);
    return { fastPath: isOn ? 'on' : nameOf(FastPathState, flow.state) };
  }

  /** A line about the node, then one for each state that the busy flows to a frontend are in. */
  explain(to: Endpoint & { protocol: string }, from: Address | undefined): string[] {
    if (this.#halt) return [`no: ${inWords(this.#halt)}`];
    const counts = new Map<string, number>();
    for (const { key } of this.#flows.values()) {
      const request = requestOf(key);
      const { protocol, client, frontend } = request;
      if (protocol !== to.protocol || frontend.address !== to.address || frontend.port !== to.port)
        continue;
      if (from !== undefined && client.address !== from) continue;
      const state = inWords(this.stateOf(request));
      counts.set(state, (counts.get(state) ?? 0) + 1);
    }
    const lines = [...counts].map(([state, count]) => {
      const flows = count === 1 ? '1 flow is' : `${count} flows are`;
      return state === 'on' ? `${flows} on it` : `${flows} not: ${state}`;
    });
    return ['for the busy TCP and UDP flows that this node forwards', ...lines];
  }
}

/** A hold that has gone leaves its flows waiting for their next sample. */
function heldBy(hold: HoldReport | undefined): OnFastPath {
  return hold ? { fastPath: hold.reason, heldBy: hold.cause } : { fastPath: 'quiet' };
}

function inWords({ fastPath, heldBy: cause }: OnFastPath): string {
  return cause ?? REASONS[fastPath] ?? fastPath;
}

function requestOf(tuple: FastFlow['key']): Request {
  return {
    protocol: nameOf(Protocol, tuple.protocol).toUpperCase(),
    client: { address: tuple.source, port: tuple.sourcePort },
    frontend: { address: tuple.destination, port: tuple.destinationPort },
  };
}

function nameOfRequest({ protocol, client, frontend }: Request): string {
  const [from, to] = [client, frontend].map(({ address, port }) => joinHostPort(address, port));
  return `${protocol} ${from} ${to}`;
}
