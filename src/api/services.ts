import { create } from '@bufbuild/protobuf';
import { Code, ConnectError } from '@connectrpc/connect';
import type { Agent } from '../agent/agent.ts';
import { addressesOf } from '../model/frontends.ts';
import type { Address } from '../net/address.ts';
import type { ObjectKey, Service } from '../kube/objects.ts';
import { addressArgument, isInNamespace } from './arguments.ts';
import { describeService, observeService } from './describe.ts';
import * as pb from './gen/holdfast/v1/status_pb.ts';

const MAX_PAGE_SIZE = 1000;
/** A page also ends when it has taken this long, so that a listing never holds up programming. */
const PAGE_MS = 10;

export class ServiceCatalogue {
  readonly #agent: Agent;
  #sortedKeys: ObjectKey[] | undefined;

  constructor(agent: Agent) {
    this.#agent = agent;
    agent.parts.store.on('service', (_key, kind) => {
      if (kind === 'Service') this.#sortedKeys = undefined;
    });
  }

  get(name: string): pb.Service {
    const key = name.includes('/') ? name : `default/${name}`;
    const service = listedServices(this.#agent).get(key);
    if (service) return observeService(this.#agent, service);
    throw new ConnectError(
      `this node does not proxy a Service named ${key}. Headless and ExternalName Services, and ` +
        'those labelled for another proxy, are not proxied.',
      Code.NotFound,
    );
  }

  /** The token is the last name examined, so paging survives changes and restarts. */
  list(request: pb.ListServicesRequest): pb.ListServicesResponse {
    const services = listedServices(this.#agent);
    const matches = this.#filter(request);
    const keys = (this.#sortedKeys ??= Array.from(services.values(), ({ key }) => key).sort());
    const size = Math.min(request.pageSize || MAX_PAGE_SIZE, MAX_PAGE_SIZE);
    const deadline = performance.now() + PAGE_MS;

    const page = create(pb.ListServicesResponseSchema);
    for (const key of keys) {
      const service = key > request.pageToken ? services.get(key) : undefined;
      if (!service) continue;
      if (matches(service)) page.services.push(describeService(this.#agent, service));
      if (page.services.length < size && performance.now() < deadline) continue;
      if (key !== keys.at(-1)) page.nextPageToken = key;
      break;
    }
    return page;
  }

  #filter(request: pb.ListServicesRequest): (service: Service) => boolean {
    const address = request.address === '' ? undefined : addressArgument(request.address);
    return (service) =>
      isInNamespace(service.key, request.namespace) &&
      (!request.onlyWithWarnings || this.#agent.reconciler.notices.of(service.key).length > 0) &&
      (address === undefined || this.#involves(service, address));
  }

  #involves(service: Service, address: Address): boolean {
    return (
      addressesOf(service).includes(address) ||
      this.#agent.parts.store
        .slicesOf(service.key)
        .some(({ endpoints }) => endpoints.some((endpoint) => endpoint.address === address))
    );
  }
}

/** An answer from half a list would be wrong, where this error is merely unhelpful. */
export function listedServices({ parts: { store }, reconciler }: Agent): typeof store.services {
  reconciler.catchUpOnClaims();
  if (store.completeness !== 'partial') return store.services;
  throw new ConnectError(
    'the agent has not yet listed the Services. "holdfast status" says why, and ' +
      '"holdfast map dump services" shows what the kernel is serving meanwhile.',
    Code.FailedPrecondition,
  );
}
