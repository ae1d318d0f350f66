import { FAMILIES } from '../addresses.ts';
import type { LabNode } from '../node.ts';
import type { Command } from '../process.ts';
import { type KubeProxyMode, ProxyProcess } from './proxy.ts';

/** The real kube-proxy, with its batching delay off. */
export class KubeProxy extends ProxyProcess {
  mode: KubeProxyMode = 'iptables';

  constructor(node: LabNode) {
    super('kube-proxy', node);
  }

  async remove(): Promise<void> {
    if (!(await this.kill())) return;
    await this.node.run(['kube-proxy', '--cleanup']);
    await this.node.sysctl({ 'net.ipv4.conf.all.route_localnet': 0 });
  }

  protected command(): Command {
    return ['kube-proxy', `--proxy-mode=${this.mode}`, '--iptables-min-sync-period=0s', '--v=2'];
  }

  /** Its health port says 200 even before the first sync, so the log has to tell. */
  protected isReady(): boolean {
    const log = this.output();
    return FAMILIES.every((family) =>
      log.includes(`"SyncProxyRules complete" ipFamily="${family}"`),
    );
  }
}
