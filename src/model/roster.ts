// Lets a change to one slice of a large Service cost what that slice costs.
import type { Address, Family } from '../net/address.ts';
import type { EndpointSlice, Service, ServicePort } from '../kube/objects.ts';
import { candidatesOf, type Locality, SCOPES, select, type Tally, tallyOf } from './endpoints.ts';
import { familiesOf } from './frontends.ts';
import {
  balancingOf,
  drawSets,
  type ProxiedPort,
  proxiedPort,
  type Sets,
  type Surroundings,
} from './proxied-port.ts';
import { isHashed } from './schedule.ts';

const MIN_SLICES = 4;

/** A port whose sets hold only what the slices that have changed put in them. */
export interface Amendment extends ProxiedPort {
  /** What those slices put in them before. */
  readonly replaces: Sets;
  /** The port, computed from all of its slices. */
  whole(): ProxiedPort;
}

export function isAmendment(port: ProxiedPort | undefined): port is Amendment {
  return port !== undefined && 'replaces' in port;
}

interface Summary {
  /** How often each address is listed. */
  readonly listings: Map<Address, number>;
  readonly ports: { readonly port: ServicePort; readonly family: Family; tally: Tally }[];
}

/**
 * The objects that a Service's ports were last computed from. An endpoint's place in the sets depends
 * on other slices in only two ways: through a twin with its address, and through the rule by which
 * the sets are drawn. While there is no twin and the rule holds, the other slices need no reading.
 */
export class Roster {
  readonly #service: Service;
  readonly #here: Locality;
  #slices: readonly EndpointSlice[];
  /** Made at the first change, so that a Service that never changes has none. */
  #summary: Summary | undefined;

  private constructor(service: Service, { slices, here }: Surroundings) {
    this.#service = service;
    this.#here = here;
    this.#slices = slices;
  }

  /** Undefined if the Service is small, or may have a schedule, which can only be replaced whole. */
  static of(service: Service, around: Surroundings): Roster | undefined {
    return isWorthAmending(service, around) ? new Roster(service, around) : undefined;
  }

  /** Moves on to the current objects. If it cannot, the roster is spent, and all must be computed. */
  advance(service: Service, around: Surroundings): Amendment[] | undefined {
    const { slices, here } = around;
    if (service !== this.#service || here !== this.#here) return undefined;
    if (!isWorthAmending(service, around)) return undefined;
    const { listings, ports } = (this.#summary ??= this.#summarise());
    const gone = without(this.#slices, slices);
    const come = without(slices, this.#slices);
    this.#slices = slices;

    count(listings, gone, -1);
    if (addressesIn([...gone, ...come]).some((address) => listings.has(address))) return undefined;
    count(listings, come, 1);

    const amendments: Amendment[] = [];
    for (const summary of ports) {
      const { port, family, tally: old } = summary;
      const before = candidatesOf(gone, port, family);
      const after = candidatesOf(come, port, family);
      const tally = (summary.tally = exchanged(old, tallyOf(before, here), tallyOf(after, here)));
      if (
        SCOPES.some((scope) => select(scope, old, here).rule !== select(scope, tally, here).rule)
      ) {
        return undefined;
      }
      amendments.push({
        ...proxiedPort(service, port, family, around, drawSets(service, port, after, here, tally)),
        replaces: drawSets(service, port, before, here, tally),
        whole: () => proxiedPort(service, port, family, around),
      });
    }
    return amendments;
  }

  #summarise(): Summary {
    const listings = new Map<Address, number>();
    count(listings, this.#slices, 1);
    const ports = familiesOf(this.#service).flatMap((family) =>
      this.#service.ports.map((port) => {
        const candidates = candidatesOf(this.#slices, port, family);
        return { port, family, tally: tallyOf(candidates, this.#here) };
      }),
    );
    return { listings, ports };
  }
}

function isWorthAmending(service: Service, { slices, here }: Surroundings): boolean {
  return (
    slices.length >= MIN_SLICES &&
    !isHashed(balancingOf(service, here).algorithm) &&
    slices.every(({ weight = 1 }) => weight <= 1)
  );
}

function without<T>(all: readonly T[], some: readonly T[]): T[] {
  const unwanted = new Set(some);
  return all.filter((each) => !unwanted.has(each));
}

function addressesIn(slices: readonly EndpointSlice[]): Address[] {
  return slices.flatMap(({ endpoints }) => endpoints.map(({ address }) => address));
}

function count(listings: Map<Address, number>, slices: readonly EndpointSlice[], by: number): void {
  for (const address of addressesIn(slices)) {
    const total = (listings.get(address) ?? 0) + by;
    if (total > 0) listings.set(address, total);
    else listings.delete(address);
  }
}

function exchanged(whole: Tally, taken: Tally, given: Tally): Tally {
  const tally = { ...whole };
  for (const name of Object.keys(tally) as (keyof Tally)[])
    tally[name] += given[name] - taken[name];
  return tally;
}
