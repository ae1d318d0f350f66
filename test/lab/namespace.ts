import { mkdirSync, rmdirSync, writeFileSync } from 'node:fs';
import { basename, join } from 'node:path';
import {
  attempt,
  type Command,
  Daemon,
  type DaemonOptions,
  type Result,
  run,
  type RunOptions,
} from './process.ts';
import { CGROUP_ROOT, scratchDirectory } from './sandbox.ts';
import { eventually } from './wait.ts';

const JOIN_CGROUP = 'echo $$ >"$0/cgroup.procs" && exec "$@"';

const DEFAULT_SETTINGS = {
  // A new namespace inherits these from the machine, and tests must not depend on the machine.
  'net.ipv4.ip_forward': 0,
  'net.ipv4.conf.all.rp_filter': 0,
  'net.ipv4.conf.default.rp_filter': 0,
  // Addresses work at once, and no ICMP error is held back because another test caused one.
  'net.ipv6.conf.default.accept_dad': 0,
  'net.ipv4.icmp_ratemask': 0,
  'net.ipv6.icmp.ratemask': 255,
};

/** A network namespace, and the cgroup that its processes run in. */
export class Namespace {
  readonly name: string;
  /** The name that `ip netns` knows. It differs from `name` when the network is another's. */
  readonly netns: string;
  readonly path: string;
  readonly cgroup: string;

  protected constructor(name: string, parentCgroup = CGROUP_ROOT, netns = name) {
    this.name = name;
    this.netns = netns;
    this.path = join('/run/netns', netns);
    this.cgroup = join(parentCgroup, name);
  }

  static create(name: string, parentCgroup?: string): Promise<Namespace> {
    return new Namespace(name, parentCgroup).open();
  }

  protected async open(): Promise<this> {
    mkdirSync(this.cgroup);
    if (this.netns !== this.name) return this;
    await run(['ip', 'netns', 'add', this.netns]);
    await Promise.all([this.ip('link set lo up'), this.sysctl(DEFAULT_SETTINGS)]);
    return this;
  }

  /** The command line that runs `command` in here. The process keeps its ID throughout. */
  enter(command: Command): Command {
    return ['sh', '-c', JOIN_CGROUP, this.cgroup, 'nsenter', `--net=${this.path}`, ...command];
  }

  /** Runs a command that must succeed, and returns its standard output. */
  run(command: Command, options?: RunOptions): Promise<string> {
    return run(this.enter(command), options);
  }

  /** Runs a command that may fail. */
  attempt(command: Command, options?: RunOptions): Promise<Result> {
    return attempt(this.enter(command), options);
  }

  spawn(command: Command, options?: DaemonOptions): Daemon {
    const name = `${this.name}-${basename(command[0] ?? '')}`;
    return new Daemon(this.enter(command), { name, ...options });
  }

  /** Runs `ip` commands in order: `ip('link add br0 type bridge', 'link set br0 up')`. */
  ip(...commands: string[]): Promise<string> {
    return run(['ip', '-netns', this.netns, '-batch', '-'], { input: commands.join('\n') + '\n' });
  }

  /** Loads an nftables script. */
  async nft(script: string): Promise<void> {
    await this.run(['nft', '--file', '-'], { input: script });
  }

  /** Only `net.*` settings are accepted, because the others belong to the whole machine. */
  async sysctl(settings: Readonly<Record<`net.${string}`, string | number>>): Promise<void> {
    const pairs = Object.entries(settings).map(([key, value]) => `${key}=${value}`);
    const foreign = pairs.find((pair) => !pair.startsWith('net.'));
    if (foreign) throw new Error(`${foreign} would change the whole machine`);
    await run(['nsenter', `--net=${this.path}`, 'sysctl', '--quiet', '--write', ...pairs]);
  }

  /** Kills the processes in here and removes the namespace. Destroy those beneath it first. */
  async destroy(): Promise<void> {
    writeFileSync(join(this.cgroup, 'cgroup.kill'), '1');
    await eventually(() => rmdirSync(this.cgroup), { intervalMs: 5 });
    if (this.netns === this.name) await run(['ip', 'netns', 'delete', this.netns]);
  }
}

/** Mounts an empty BPF file system and returns its path. */
export async function mountBpffs(): Promise<string> {
  const directory = scratchDirectory('bpffs');
  await run(['mount', '-t', 'bpf', 'bpf', directory]);
  return directory;
}
