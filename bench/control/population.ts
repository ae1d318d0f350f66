// Services to fill a cluster with. No traffic is ever sent to their endpoints.
import { endpointSlice, hostIn, service, SERVICE_CIDRS } from '../../test/lab/index.ts';
import type { ApiClient, ApiObject, SliceObject } from '../../test/lab/index.ts';
import { pathOf } from '../../test/lab/kube/client.ts';

const ENDPOINT_CIDRS = { IPv4: '100.64.0.0/10', IPv6: 'fd00:64::/64' };
const FIRST_CLUSTER_IP = 1024;
const WRITERS = 16;

export function endpointAddress(number: number): string {
  return hostIn(ENDPOINT_CIDRS, number + 1).IPv4;
}

export function addresses(first: number, count: number): string[] {
  return Array.from({ length: count }, (_, i) => endpointAddress(first + i));
}

export function fillerSlice(number: number, endpoints: number, offset = 0): SliceObject {
  return endpointSlice(`filler-${number}`, {
    endpoints: addresses(number * endpoints + offset, endpoints),
  });
}

/** The Services numbered from `first` up to `end`, each with its slice. */
export function fillers(first: number, end: number, endpoints: number): ApiObject[] {
  return Array.from({ length: end - first }, (_, i) => first + i).flatMap((number) => [
    service(`filler-${number}`, {
      clusterIPs: [hostIn(SERVICE_CIDRS, FIRST_CLUSTER_IP + number).IPv4],
    }),
    fillerSlice(number, endpoints),
  ]);
}

/** Works through the items several at a time. */
export async function inParallel<T>(
  items: Iterable<T>,
  work: (item: T) => Promise<unknown>,
): Promise<void> {
  const queue = [...items].values();
  const writer = async (): Promise<void> => {
    for (const item of queue) await work(item);
  };
  await Promise.all(Array.from({ length: WRITERS }, writer));
}

export function createAll(api: ApiClient, objects: readonly ApiObject[]): Promise<void> {
  return inParallel(objects, (object) =>
    api.request('POST', pathOf(object).replace(/\/[^/]+$/, ''), object),
  );
}

export function replace(api: ApiClient, object: ApiObject): Promise<unknown> {
  return api.request('PUT', pathOf(object), object);
}
