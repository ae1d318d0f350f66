import {
  endpointSlice,
  type Host,
  hostIn,
  Lab,
  service,
  SERVICE_CIDRS,
  tcp,
} from '../../test/lab/index.ts';
import type { SliceObject } from '../../test/lab/index.ts';
import type { LabNode } from '../../test/lab/node.ts';
import type { ProxyProcess } from '../../test/lab/proxies/proxy.ts';
import type { Contender } from '../contenders.ts';
import { PEER_PORT, serve, timeToAnswer } from '../sockets/peer.ts';
import { replace } from './population.ts';

// It sorts after every other Service, so it is never the first to be programmed.
const WATCHED = 'zz-watched';
const TARGET = tcp(hostIn(SERVICE_CIDRS, 500).IPv4, 80);

/** One node, and a pod that watches one Service whose endpoint moves between two servers. */
export class Stage {
  readonly lab: Lab;
  readonly node: LabNode;
  readonly #client: Host;
  readonly #servers: Readonly<Record<'a' | 'b', Host>>;
  readonly #capSeconds: number;
  #serving: 'a' | 'b' = 'a';

  private constructor(
    lab: Lab,
    node: LabNode,
    pods: Record<'client' | 'a' | 'b', Host>,
    capSeconds: number,
  ) {
    this.lab = lab;
    this.node = node;
    this.#client = pods.client;
    this.#servers = pods;
    this.#capSeconds = capSeconds;
  }

  static async start(source: 'api' | 'manifests', capSeconds: number): Promise<Stage> {
    const lab = await Lab.start({ nodes: 0, proxy: 'none', source });
    const node = await lab.addNode();
    const add = (name: string): Promise<Host> => lab.addPod(name, node, { serve: false });
    const pods = { client: await add('client'), a: await add('a'), b: await add('b') };
    await Promise.all([serve(pods.a, 'a'), serve(pods.b, 'b')]);
    const stage = new Stage(lab, node, pods, capSeconds);
    await lab.apply(service(WATCHED, { clusterIPs: [TARGET.address] }), stage.#slice());
    return stage;
  }

  proxy(contender: Contender): ProxyProcess {
    if (contender !== 'iptables' && contender !== 'nftables') return this.node.holdfast;
    this.node.kubeProxy.mode = contender;
    return this.node.kubeProxy;
  }

  /** Milliseconds from starting a proxy on a clean node to the first connection. */
  async coldStart(contender: Contender): Promise<number | undefined> {
    await this.clear();
    return this.timeToAnswer(() => this.proxy(contender).launch([]));
  }

  /** Milliseconds from sending an endpoint change to the first connection that follows it. */
  change(): Promise<number | undefined> {
    const slice = this.#swap();
    return this.timeToAnswer(() => replace(this.lab.controlPlane.api, slice));
  }

  /** Milliseconds that the API server takes to accept such a change. */
  async changeUnwatched(): Promise<number> {
    const start = performance.now();
    await replace(this.lab.controlPlane.api, this.#swap());
    return performance.now() - start;
  }

  /** kube-proxy's own clean-up takes minutes on a large rule set. */
  async clear(): Promise<void> {
    if (await this.node.kubeProxy.kill()) {
      const rules = await this.node.run(['nft', 'list', 'tables']);
      const own = rules
        .split('\n')
        .filter((table) => /^table ip6? (nat|filter|mangle|kube-proxy)$/.test(table));
      await this.node.nft(own.map((table) => `delete ${table}\n`).join(''));
      this.node.kubeProxy.daemon = undefined;
    }
    // Links that merely lose their pins detach later, and would answer in the next proxy's place.
    if (await this.node.holdfast.kill()) await this.node.holdfast.cli('agent', '--cleanup');
    await this.node.useProxy('none');
  }

  /** Milliseconds from the start of `act` until the Service leads to its present endpoint. */
  timeToAnswer(act: () => unknown): Promise<number | undefined> {
    return timeToAnswer(this.#client, TARGET, this.#serving, this.#capSeconds, act);
  }

  #swap(): SliceObject {
    this.#serving = this.#serving === 'a' ? 'b' : 'a';
    return this.#slice();
  }

  #slice(): SliceObject {
    const ports = [{ name: '', port: PEER_PORT, protocol: 'TCP' }];
    return endpointSlice(WATCHED, {
      ports,
      endpoints: [this.#servers[this.#serving].address.IPv4],
    });
  }
}
