import { both, CLUSTER_CIDRS } from '../addresses.ts';
import type { LabNode } from '../node.ts';
import type { Command, Daemon, Exit } from '../process.ts';

export type KubeProxyMode = 'iptables' | 'nftables';
export type ProxyKind = 'holdfast' | KubeProxyMode | 'none';

/** kube-proxy refuses an empty value, so this stands for leaving the flag out. */
const NO_CLUSTER_CIDR = '--cluster-cidr=';

/** A Service proxy on one node. Stopping it leaves in the kernel whatever it put there. */
export abstract class ProxyProcess {
  /** The latest run, for its output and its exit status. */
  daemon: Daemon | undefined;
  protected readonly node: LabNode;
  readonly #name: string;
  #flags: readonly string[] = [];

  constructor(name: string, node: LabNode) {
    this.#name = name;
    this.node = node;
  }

  protected abstract command(): Command;
  protected abstract isReady(): boolean | Promise<boolean>;
  /** Kills the proxy and removes what it put in the kernel. */
  abstract remove(): Promise<void>;

  get running(): boolean {
    return this.daemon?.running ?? false;
  }

  /** Starts it without waiting. `flags` override the lab's, and are kept for later starts. */
  launch(flags = this.#flags): Daemon {
    if (this.running) throw new Error(`${this.#name} is already running on ${this.node.name}`);
    this.#flags = flags;
    const command = [
      ...this.command(),
      ...this.node.source.flags,
      `--hostname-override=${this.node.name}`,
      ...(flags.includes(NO_CLUSTER_CIDR)
        ? []
        : [`--cluster-cidr=${both(CLUSTER_CIDRS).join(',')}`]),
      // These two would otherwise change settings of the whole machine, or need more privilege.
      '--conntrack-max-per-core=0',
      '--oom-score-adj=0',
      ...flags.filter((flag) => flag !== NO_CLUSTER_CIDR),
    ];
    return (this.daemon = this.node.spawn(command, { name: `${this.node.name}-${this.#name}` }));
  }

  async ready(): Promise<void> {
    if (!this.daemon) throw new Error(`${this.#name} was never started on ${this.node.name}`);
    await this.daemon.waitFor('to be ready', () => this.isReady());
  }

  async start(flags?: readonly string[]): Promise<void> {
    this.launch(flags);
    await this.ready();
  }

  async stop(signal?: NodeJS.Signals): Promise<Exit | undefined> {
    return this.daemon?.stop(signal);
  }

  kill(): Promise<Exit | undefined> {
    return this.stop('SIGKILL');
  }

  async restart(signal?: NodeJS.Signals): Promise<void> {
    await this.stop(signal);
    await this.start();
  }

  /** The latest run's log. */
  output(): string {
    return this.daemon?.output() ?? '';
  }
}
