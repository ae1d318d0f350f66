import { join } from 'node:path';
import type { Host } from '../../test/lab/index.ts';
import { Lab, PROJECT_ROOT, run, scratchDirectory, SERVER_PORT } from '../../test/lab/index.ts';
import { waitFor } from '../../test/lab/index.ts';
import type { LabNode } from '../../test/lab/node.ts';
import type { Contender } from '../measure.ts';
import { FRAME_BYTES, udpFrame } from './frames.ts';

const FLOWS = 1024;
const FLOWS_OPENED_AT_ONCE = 128;
const BURSTS = 12;
const PACKETS_PER_BURST = 100 * FLOWS;
const NOBODY = '02:00:00:00:00:01';

interface Parts {
  readonly lab: Lab;
  readonly node: LabNode;
  readonly client: Host;
  readonly backend: Host;
  readonly nodePort: number;
  readonly generator: string;
}

/**
 * One node between a generator and a sink, both on the far end of its uplink. The flows belong to
 * an outside client, and lead through a NodePort to a real pod on another node.
 */
export class Rig {
  readonly #parts: Parts;
  /** The router's end of the node's uplink. */
  readonly #wire: string;

  private constructor(parts: Parts) {
    this.#parts = parts;
    this.#wire = parts.lab.router.portOf([parts.node, 'eth0']);
  }

  static async start(): Promise<Rig> {
    const generator = join(scratchDirectory('bench'), 'generator');
    const source = join(PROJECT_ROOT, 'bench/forwarding/generator.c');
    await run(['gcc', '-O2', '-Wall', '-Wextra', '-Werror', '-o', generator, source]);

    const lab = await Lab.start({ nodes: 0, proxy: 'none' });
    const node = await lab.addNode();
    const backend = await lab.addPod('backend', await lab.addNode());
    const client = await lab.addOutsider('client');
    const { nodePortNumber: nodePort } = await lab.expose('bench', { backends: [backend] });
    return new Rig({ lab, node, client, backend, nodePort, generator });
  }

  /** Nanoseconds for each packet that the node discards unread, with no program attached. */
  async generatorCost(): Promise<number> {
    await this.#parts.node.useProxy('none');
    return this.#bestBurst(await this.#frames(NOBODY));
  }

  /** Nanoseconds for each packet forwarded, the generator's cost included. */
  async forwardingCost({ name, proxy, flags }: Contender): Promise<number> {
    const { lab, node, backend } = this.#parts;
    await node.useProxy(proxy, flags);
    await lab.synced();
    const frames = await this.#frames(await macOf(node, 'eth0'));
    await this.#openFlows(frames);

    const translated = `ip saddr ${node.address.IPv4} ip daddr ${backend.address.IPv4} udp dport ${SERVER_PORT}`;
    const sink = await startSink(lab.router, this.#wire, translated);
    const cost = await this.#bestBurst(frames);
    const [arrived, sent] = [await sink.count(), BURSTS * PACKETS_PER_BURST];
    await sink.remove();
    if (arrived !== sent) throw new Error(`${name} forwarded ${arrived} of ${sent} packets`);
    return cost;
  }

  stop(): Promise<void> {
    return this.#parts.lab.stop();
  }

  async #frames(nodeMac: string): Promise<Buffer[]> {
    const { lab, node, client, nodePort } = this.#parts;
    const from = { mac: await macOf(lab.router, 'lan'), address: client.address.IPv4 };
    const to = { mac: nodeMac, address: node.address.IPv4, port: nodePort };
    return Array.from({ length: FLOWS }, (_, i) => udpFrame({ ...from, port: 20_000 + i }, to));
  }

  /** Has the real backend answer each flow once, so that every proxy knows it as established. */
  async #openFlows(frames: Buffer[]): Promise<void> {
    const { node, client, nodePort } = this.#parts;
    const replies = `ip saddr ${node.address.IPv4} udp sport ${nodePort}`;
    const sink = await startSink(client, 'eth0', replies);
    for (let end = FLOWS_OPENED_AT_ONCE; end <= FLOWS; end += FLOWS_OPENED_AT_ONCE) {
      await this.#send(frames.slice(end - FLOWS_OPENED_AT_ONCE, end), FLOWS_OPENED_AT_ONCE, 1);
      await waitFor(`${end} flows to be answered`, async () => (await sink.count()) === end);
    }
    await sink.remove();
  }

  async #bestBurst(frames: Buffer[]): Promise<number> {
    return Math.min(...(await this.#send(frames, PACKETS_PER_BURST, BURSTS))) / PACKETS_PER_BURST;
  }

  async #send(frames: Buffer[], packets: number, bursts: number): Promise<number[]> {
    const { lab, generator } = this.#parts;
    const command = [generator, this.#wire, ...[FRAME_BYTES, packets, bursts].map(String)];
    const durations = await lab.router.run(command, { input: Buffer.concat(frames) });
    return durations.trim().split('\n').map(Number);
  }
}

interface Sink {
  count(): Promise<number>;
  remove(): Promise<void>;
}

/** Counts and drops the packets that match, as early as netfilter can. */
async function startSink(host: Host, device: string, match: string): Promise<Sink> {
  await host.nft(`
    table netdev sink {
      chain ingress {
        type filter hook ingress device "${device}" priority 0
        ${match} counter drop
      }
    }`);
  const list = (): Promise<string> => host.run(['nft', 'list', 'table', 'netdev', 'sink']);
  return {
    count: async () => Number(/packets (\d+)/.exec(await list())?.[1]),
    remove: () => host.nft('delete table netdev sink'),
  };
}

async function macOf(host: Host, device: string): Promise<string> {
  return /link\/ether (\S+)/.exec(await host.ip(`link show ${device}`))?.[1] ?? '';
}
