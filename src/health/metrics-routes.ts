// The paths of kube-proxy's metrics listener.
import { setTimeout as sleep } from 'node:timers/promises';
import { Counter, Gauge, Registry } from 'prom-client';
import type { AgentConfig, ListenAddress } from '../config/agent-config.ts';
import { formatDuration } from '../config/duration.ts';
import { nodePortSelector } from '../config/node-port-addresses.ts';
import { joinHostPort } from '../net/address.ts';
import { formatCidr } from '../net/cidr.ts';
import { type Handler, jsonReply, NOT_FOUND, type Reply, textReply } from './listener.ts';

export function metricsRoutes(config: AgentConfig, registry: Registry): Handler {
  const slis = new Registry();
  const ping = { name: 'ping', type: 'healthz' };
  const lastPing = new Gauge({
    name: 'kubernetes_healthcheck',
    help: 'The result of the latest health check',
    labelNames: ['name', 'type'],
    registers: [slis],
  });
  const pings = new Counter({
    name: 'kubernetes_healthchecks_total',
    help: 'The results of all health checks',
    labelNames: ['name', 'status', 'type'],
    registers: [slis],
  });

  const [scrape, scrapeSlis] = [scraperOf(registry), scraperOf(slis)];
  return (path) => {
    switch (path) {
      case '/metrics':
        return scrape();
      case '/metrics/slis':
        return scrapeSlis();
      case '/healthz':
        lastPing.set(ping, 1);
        pings.inc({ ...ping, status: 'success' });
        return textReply(200, 'ok');
      case '/proxyMode':
        return textReply(200, config.mode);
      case '/configz':
        return jsonReply(true, { 'kubeproxy.config.k8s.io': configz(config) });
      default:
        return NOT_FOUND;
    }
  };
}

/**
 * Requests that arrive together share one collection, which begins after they do. Each collection
 * is followed by a pause as long as itself, so no number of scrapers can keep the agent busy.
 */
function scraperOf(registry: Registry): () => Promise<Reply> {
  let next: Promise<Reply> | undefined;
  let rested: Promise<unknown> = Promise.resolve();
  const collect = async (): Promise<Reply> => {
    await rested;
    next = undefined;
    const startedAt = performance.now();
    const text = registry.metrics();
    rested = Promise.allSettled([text]).then(() => sleep(performance.now() - startedAt));
    return { status: 200, type: registry.contentType, body: Buffer.from(await text) };
  };
  return () => (next ??= collect());
}

/** The settings in force, under the names of kube-proxy's internal Go struct. */
function configz(config: AgentConfig): object {
  const { source, detectLocal: local, nodePortAddresses: nodePorts } = config;
  const listener = (where?: ListenAddress): string =>
    where ? joinHostPort(where.address, where.port) : '';
  const orNull = (list: string[]): string[] | null => (list.length > 0 ? list : null);
  return {
    Linux: { MasqueradeAll: config.masqueradeAll },
    ClientConnection:
      source.kind === 'api'
        ? { Kubeconfig: source.kubeconfig ?? '', QPS: source.qps, Burst: source.burst }
        : {},
    Logging: config.logging,
    HostnameOverride: config.nodeName,
    BindAddress: config.nodeIP ?? '0.0.0.0',
    HealthzBindAddress: listener(config.healthzAddress),
    MetricsBindAddress: listener(config.metricsAddress),
    BindAddressHardFail: config.bindAddressHardFail,
    Mode: config.mode,
    IPTables: { LocalhostNodePorts: config.localhostNodePorts },
    DetectLocalMode: local.mode === 'None' ? 'ClusterCIDR' : local.mode,
    DetectLocal: {
      BridgeInterface: local.mode === 'BridgeInterface' ? local.bridge : '',
      ClusterCIDRs: local.mode === 'ClusterCIDR' ? local.cidrs.map(formatCidr) : null,
      InterfaceNamePrefix: local.mode === 'InterfaceNamePrefix' ? local.prefix : '',
    },
    NodePortAddresses: orNull(nodePorts.map((each) => nodePortSelector.format(each))),
    SyncPeriod: formatDuration(config.syncPeriodMs),
  };
}
