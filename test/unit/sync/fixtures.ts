import fc from 'fast-check';
import { ALGORITHMS } from '../../../src/config/agent-config.ts';
import { Claims } from '../../../src/model/claims.ts';
import type { Locality } from '../../../src/model/endpoints.ts';
import { proxiedPortsOf } from '../../../src/model/proxied-port.ts';
import { parseCidr } from '../../../src/net/cidr.ts';
import { type Endpoint, type EndpointSlice, type Service } from '../../../src/kube/objects.ts';

export const HERE: Locality = {
  nodeName: 'here',
  zone: 'east',
  primaryIPs: ['192.168.0.1'],
  preferSameNode: true,
  algorithm: 'random',
  skipDeadBackends: false,
};

export const cidrs = (...texts: string[]) => texts.map((text) => parseCidr(text)!);

export function service(name: string, rest: Partial<Service> = {}): Service {
  return {
    key: `default/${name}`,
    uid: name,
    createdAt: 0,
    clusterIPs: ['10.96.0.1'],
    externalIPs: [],
    loadBalancerIPs: [],
    sourceRanges: [],
    ports: [{ name: '', protocol: 'TCP', port: 80, nodePort: 0 }],
    internalPolicy: 'Cluster',
    externalPolicy: 'Cluster',
    affinitySeconds: 0,
    healthCheckNodePort: 0,
    ...rest,
  };
}

export function endpoint(address: string, rest: Partial<Endpoint> = {}): Endpoint {
  return {
    address,
    ready: true,
    serving: true,
    terminating: false,
    nodeName: 'there',
    zoneHints: [],
    nodeHints: [],
    ...rest,
  };
}

export function slice(
  name: string,
  endpoints: readonly Endpoint[],
  rest: Partial<EndpointSlice> = {},
): EndpointSlice {
  return {
    key: `default/${name}-1`,
    serviceKey: `default/${name}`,
    family: 'IPv4',
    ports: [
      { name: '', protocol: 'TCP', port: 8080 },
      { name: 'dns', protocol: 'UDP', port: 5353 },
    ],
    endpoints,
    triggeredAt: undefined,
    ...rest,
  };
}

/** `count` ready endpoints, from the `first`th address of 10.0.0.0/8. */
export function pods(count: number, first = 1): Endpoint[] {
  return Array.from({ length: count }, (_, i) => {
    const n = first + i;
    return endpoint(`10.${n >> 16}.${(n >> 8) & 255}.${n & 255}`);
  });
}

export interface Cluster {
  readonly services: readonly Service[];
  readonly slices: readonly EndpointSlice[];
}

export function portsOf({ services, slices }: Cluster, here = HERE) {
  const claims = new Claims();
  for (const each of services) claims.update(each.key, each);
  return services.flatMap((each) => {
    const own = slices.filter(({ serviceKey }) => serviceKey === each.key);
    return [...proxiedPortsOf(each, { slices: own, here, claims })];
  });
}

const policies = fc.constantFrom('Cluster' as const, 'Local' as const);

/** Addresses come from small pools, so that Services collide and frontends change hands. */
function deployments(name: string, nth: number) {
  const shared = fc.subarray(['203.0.113.1', '203.0.113.2', '2001:db8::1']);
  const spec = fc.record({
    createdAt: fc.nat(2),
    clusterIPs: fc.subarray([`10.96.0.${nth + 1}`, `fd00:96::${nth + 1}`], { minLength: 1 }),
    externalIPs: shared,
    loadBalancerIPs: shared,
    sourceRanges: fc.subarray(cidrs('198.51.100.0/24', '192.168.0.0/16', '2001:db8:1::/48')),
    ports: fc.subarray(
      [
        { name: '', protocol: 'TCP' as const, port: 80, nodePort: 30080 },
        { name: 'dns', protocol: 'UDP' as const, port: 53, nodePort: 0 },
      ],
      { minLength: 1 },
    ),
    internalPolicy: policies,
    externalPolicy: policies,
    affinitySeconds: fc.constantFrom(0, 60),
    algorithm: fc.constantFrom(undefined, undefined, ...ALGORITHMS),
    skipDeadBackends: fc.constantFrom(undefined, undefined, true),
  });
  const state = fc.record({
    nodeName: fc.constantFrom('here', 'there'),
    ready: fc.constantFrom(true, true, false),
    serving: fc.boolean(),
    terminating: fc.boolean(),
  });
  const endpoints = (prefix: string) =>
    fc
      .array(fc.tuple(fc.integer({ min: 1, max: 8 }), state), { maxLength: 8 })
      .map((all) => all.map(([host, rest]) => endpoint(`${prefix}${host}`, rest)));
  const weighted = fc.record({
    key: fc.constant(`default/${name}-weighted`),
    endpoints: endpoints(`10.244.${nth}.`),
    weight: fc.constantFrom(0, 1, 3),
  });
  return fc
    .tuple(spec, endpoints(`10.244.${nth}.`), endpoints(`fd00:244:${nth + 1}::`), weighted)
    .map(([rest, v4, v6, other]) => ({
      service: service(name, rest),
      slices: [
        slice(name, v4),
        slice(name, v6, { key: `default/${name}-6`, family: 'IPv6' }),
        slice(name, [], other),
      ],
    }));
}

export const clusters: fc.Arbitrary<Cluster> = fc
  .tuple(...['a', 'b', 'c'].map((name, nth) => fc.option(deployments(name, nth), { freq: 4 })))
  .map((all) => all.filter((each) => each !== null))
  .map((all) => ({
    services: all.map((each) => each.service),
    slices: all.flatMap((each) => each.slices),
  }));
