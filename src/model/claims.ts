import type { ObjectKey, Service, ServicePort } from '../kube/objects.ts';
import { familiesOf, formatDestination, type FrontendKind, frontendsOf } from './frontends.ts';

export interface Claim {
  readonly service: Service;
  readonly port: ServicePort;
  readonly kind: FrontendKind;
}

/** A destination that a Service asks for and another Service has. */
export interface Conflict {
  readonly destination: string;
  readonly winner: ObjectKey;
}

/** What the API server allocates beats what a controller assigns, which beats what anyone may type. */
const RANK: Readonly<Record<FrontendKind, number>> = {
  ClusterIP: 0,
  NodePort: 0,
  LoadBalancer: 1,
  ExternalIP: 2,
};

/** Who gets each destination. The answer depends on the Services alone, so all nodes agree. */
export class Claims {
  readonly #services = new Map<ObjectKey, Service>();
  /** By formatted destination, the best claim first. */
  readonly #claims = new Map<string, readonly Claim[]>();

  /** Records a Service's new state, and returns the other Services that share a destination with it. */
  update(key: ObjectKey, service: Service | undefined): Set<ObjectKey> {
    const rivals = new Set<ObjectKey>();
    const revise = (destination: string, claims: Claim[]): void => {
      for (const claim of claims) rivals.add(claim.service.key);
      if (claims.length > 0) this.#claims.set(destination, claims);
      else this.#claims.delete(destination);
    };

    const before = this.#services.get(key);
    for (const [destination] of claimsOf(before)) {
      revise(
        destination,
        this.on(destination).filter((claim) => claim.service !== before),
      );
    }
    for (const [destination, claim] of claimsOf(service)) {
      revise(destination, this.on(destination).concat(claim).sort(byPrecedence));
    }
    if (service) this.#services.set(key, service);
    else this.#services.delete(key);
    rivals.delete(key);
    return rivals;
  }

  /** Every claim on a formatted destination. The first is the one in force. */
  on(destination: string): readonly Claim[] {
    return this.#claims.get(destination) ?? [];
  }

  lostBy(key: ObjectKey): Conflict[] {
    return claimsOf(this.#services.get(key)).flatMap(([destination]) => {
      const winner = this.on(destination)[0]?.service.key ?? key;
      return winner === key ? [] : [{ destination, winner }];
    });
  }
}

function claimsOf(service: Service | undefined): [destination: string, claim: Claim][] {
  if (!service) return [];
  const claims: [string, Claim][] = [];
  for (const family of familiesOf(service)) {
    for (const port of service.ports) {
      for (const frontend of frontendsOf(service, port, family)) {
        claims.push([formatDestination(frontend), { service, port, kind: frontend.kind }]);
      }
    }
  }
  return claims;
}

function byPrecedence(a: Claim, b: Claim): number {
  return (
    RANK[a.kind] - RANK[b.kind] ||
    a.service.createdAt - b.service.createdAt ||
    Number(a.service.key > b.service.key) - Number(a.service.key < b.service.key)
  );
}
