import { both, hostIn, LAN, onNetwork, type PerFamily } from './addresses.ts';
import { podCidrsOf, ROUTER_ADDRESS } from './addresses.ts';
import { Host } from './host.ts';
import { node, type NodeOptions } from './kube/objects.ts';
import { addAddresses, addRoutes, FORWARDING } from './links.ts';
import { mountBpffs } from './namespace.ts';
import { Holdfast } from './proxies/holdfast.ts';
import { KubeProxy } from './proxies/kube-proxy.ts';
import type { ProxyKind } from './proxies/proxy.ts';
import type { Router } from './router.ts';
import type { LabSource } from './sources.ts';

/** A node: its own network, cgroup and BPF file system, and either proxy. */
export class LabNode extends Host {
  /** Counts from 1. */
  readonly number: number;
  readonly podCidrs: PerFamily;
  readonly source: LabSource;
  readonly holdfast: Holdfast;
  readonly kubeProxy = new KubeProxy(this);
  #pods = 0;

  private constructor(name: string, number: number, source: LabSource, bpfRoot: string) {
    super(name, hostIn(LAN, 10 + number));
    this.number = number;
    this.podCidrs = podCidrsOf(number);
    this.source = source;
    this.holdfast = new Holdfast(this, bpfRoot);
  }

  static async start(
    name: string,
    number: number,
    router: Router,
    source: LabSource,
  ): Promise<LabNode> {
    const self = await new LabNode(name, number, source, await mountBpffs()).open();
    // Strict reverse-path filtering is the harder case, and some distributions' default.
    await self.sysctl({ ...FORWARDING, 'net.ipv4.conf.all.rp_filter': 1 });
    await router.plugIn([self, 'eth0'], 'lan');
    await self.ip(
      ...addAddresses('eth0', onNetwork(self.address, LAN)),
      ...addRoutes('default', ROUTER_ADDRESS),
    );
    await self.register();
    return self;
  }

  get hasProxy(): boolean {
    return this.holdfast.running || this.kubeProxy.running;
  }

  /** Writes the Node object, for instance to give it a zone or a taint. */
  register(options: NodeOptions = {}): Promise<void> {
    const own = { addresses: both(this.address), podCIDRs: both(this.podCidrs) };
    return this.source.apply(node(this.name, { ...own, ...options }));
  }

  /** Wipes out the present proxy, its connections included, and starts another. */
  async useProxy(kind: ProxyKind, flags: readonly string[] = []): Promise<void> {
    await Promise.all([this.holdfast.remove(), this.kubeProxy.remove()]);
    await this.run(['conntrack', '--flush']);
    if (kind === 'none') return;
    if (kind === 'holdfast') return this.holdfast.start(flags);
    this.kubeProxy.mode = kind;
    await this.kubeProxy.start(flags);
  }

  /** Numbers the node's pods, from 10 so that they stay clear of gateways. */
  nextPodNumber(): number {
    return 10 + this.#pods++;
  }

  override async destroy(): Promise<void> {
    await this.holdfast.remove();
    await super.destroy();
  }
}

export interface HostPort {
  readonly hostPort: number;
  readonly containerPort: number;
  readonly protocol: 'tcp' | 'udp';
}

export interface PodOptions {
  readonly hostNetwork?: boolean;
  /** Only the `cni-*` networks have these. */
  readonly hostPorts?: readonly HostPort[];
}

export class Pod extends Host {
  readonly node: LabNode;
  readonly hostPorts: readonly HostPort[];
  /** The node's end of the pod's link. */
  device: string;

  private constructor(name: string, node: LabNode, { hostNetwork, hostPorts = [] }: PodOptions) {
    const number = node.nextPodNumber();
    const address = hostNetwork ? node.address : hostIn(node.podCidrs, number);
    super(name, address, node.cgroup, hostNetwork ? node.netns : name);
    this.node = node;
    this.hostPorts = hostPorts;
    this.device = `veth${number}`;
  }

  static start(name: string, node: LabNode, options: PodOptions): Promise<Pod> {
    return new Pod(name, node, options).open();
  }

  override async destroy(): Promise<void> {
    if (this.netns === this.name) await this.ip('link delete eth0');
    await super.destroy();
  }
}
