import type { V1Endpoint } from '@kubernetes/client-node';
import type { Family } from '../../src/net/address.ts';
import { EXTERNAL_IP_CIDRS, FAMILIES, hostIn, LOAD_BALANCER_CIDRS } from './addresses.ts';
import { type PerFamily, SERVICE_CIDRS } from './addresses.ts';
import { type Host, SERVER_PORT } from './host.ts';
import { endpointSlice, service } from './kube/objects.ts';
import type { ApiObject, ServiceObject, ServiceOptions, SliceObject } from './kube/objects.ts';
import { LabNode, Pod } from './node.ts';
import { type Target, type Transport, TRANSPORTS } from './traffic/types.ts';

export const SERVICE_PORT = 80;

/** A host, alone or with the rest of its endpoint: `{ host, conditions: { ready: false } }`. */
export type Backend = Host | ({ host: Host } & Omit<V1Endpoint, 'addresses'>);

export interface ExposeOptions extends ServiceOptions {
  readonly backends?: readonly Backend[];
  readonly targetPort?: number;
  /** Both by default. */
  readonly families?: readonly Family[];
}

interface Cluster {
  apply(...objects: ApiObject[]): Promise<void>;
  delete(...objects: ApiObject[]): Promise<void>;
  synced(): Promise<void>;
}

/**
 * A Service and its slices. By default it has every kind of frontend, for TCP and UDP, in both
 * families. Each change returns once every running proxy has applied it.
 */
export class LabService {
  readonly name: string;
  readonly clusterIPs: PerFamily;
  readonly loadBalancerIPs: PerFamily;
  readonly externalIPs: PerFamily;
  readonly nodePortNumber: number;
  readonly healthCheckNodePort: number;
  readonly #cluster: Cluster;
  #options: ExposeOptions = {};

  constructor(name: string, number: number, cluster: Cluster) {
    this.name = name;
    this.clusterIPs = hostIn(SERVICE_CIDRS, 100 + number);
    this.loadBalancerIPs = hostIn(LOAD_BALANCER_CIDRS, number);
    this.externalIPs = hostIn(EXTERNAL_IP_CIDRS, number);
    this.nodePortNumber = 30_000 + 2 * number;
    this.healthCheckNodePort = this.nodePortNumber + 1;
    this.#cluster = cluster;
  }

  clusterIP(protocol: Transport = 'TCP', family: Family = 'IPv4'): Target {
    return { protocol, address: this.clusterIPs[family], port: SERVICE_PORT };
  }

  loadBalancer(protocol: Transport = 'TCP', family: Family = 'IPv4'): Target {
    return { protocol, address: this.loadBalancerIPs[family], port: SERVICE_PORT };
  }

  externalIP(protocol: Transport = 'TCP', family: Family = 'IPv4'): Target {
    return { protocol, address: this.externalIPs[family], port: SERVICE_PORT };
  }

  nodePort(node: LabNode, protocol: Transport = 'TCP', family: Family = 'IPv4'): Target {
    return { protocol, address: node.address[family], port: this.nodePortNumber };
  }

  /** Changes the options given and keeps the others. */
  async update(changes: ExposeOptions): Promise<void> {
    await this.write(changes);
    await this.#cluster.synced();
  }

  /** Like `update`, without waiting for the proxies. */
  async write(changes: ExposeOptions): Promise<void> {
    this.#options = { ...this.#options, ...changes };
    await this.#cluster.apply(...this.objects());
  }

  async delete(): Promise<void> {
    await this.#cluster.delete(...this.objects());
    await this.#cluster.synced();
  }

  objects(): [ServiceObject, ...SliceObject[]] {
    const { backends = [], targetPort = SERVER_PORT, families = FAMILIES, ...own } = this.#options;
    const spec = { ...this.#defaults(own, families), ...own };
    const ports = spec.ports?.map(({ name, protocol }) => ({
      name: name ?? '',
      protocol,
      port: targetPort,
    }));
    const slices = families.map((family) => {
      const endpoints = backends.map((backend) => endpointOf(backend, family));
      return endpointSlice(this.name, { namespace: own.namespace, family, ports, endpoints });
    });
    return [service(this.name, spec), ...slices];
  }

  #defaults(own: ServiceOptions, families: readonly Family[]): ServiceOptions {
    const { type = 'LoadBalancer', externalTrafficPolicy } = own;
    const pick = (addresses: PerFamily): string[] => families.map((family) => addresses[family]);
    const ports = TRANSPORTS.map((protocol) => ({
      name: protocol.toLowerCase(),
      protocol,
      port: SERVICE_PORT,
      nodePort: type === 'ClusterIP' ? undefined : this.nodePortNumber,
    }));
    const common = { type, ports, clusterIPs: pick(this.clusterIPs) };
    if (type !== 'LoadBalancer') return common;
    return {
      ...common,
      ingress: pick(this.loadBalancerIPs),
      externalIPs: pick(this.externalIPs),
      healthCheckNodePort: externalTrafficPolicy === 'Local' ? this.healthCheckNodePort : undefined,
    };
  }
}

function endpointOf(backend: Backend, family: Family): V1Endpoint {
  const { host, ...rest } = 'host' in backend ? backend : { host: backend };
  const node = host instanceof Pod ? host.node : host instanceof LabNode ? host : undefined;
  return { addresses: [host.address[family]], nodeName: node?.name, ...rest };
}
