import { both, FAMILIES, hostIn, SERVICE_CIDRS } from './addresses.ts';
import { type Host, SERVER_PORT } from './host.ts';
import { endpointSlice, service } from './kube/objects.ts';
import type { LabSource } from './sources.ts';
import { tcp } from './traffic/types.ts';
import { waitFor } from './wait.ts';

const NAME = 'lab-marker';
const ADDRESS = hostIn(SERVICE_CIDRS, 99);

/**
 * A Service that tells when a proxy has caught up, whichever proxy it is. Changes arrive in order,
 * so once the marker's new port answers, the Services and slices written before it are in force.
 */
export class Marker {
  readonly #source: LabSource;
  readonly #backend: Host;
  #port = 0;
  #lastRound: Promise<unknown> = Promise.resolve();
  #nextRound: Promise<void> | undefined;

  constructor(source: LabSource, backend: Host) {
    this.#source = source;
    this.#backend = backend;
  }

  /** Waits until these hosts see all that was written before. Concurrent callers share a round. */
  catchUp(hosts: () => readonly Host[]): Promise<void> {
    this.#nextRound ??= this.#inTurn(async () => {
      this.#nextRound = undefined;
      if (hosts().length === 0) return;
      // A proxy may apply the first move together with the earlier changes, and removals come last.
      for (let move = 0; move < 2; move++) {
        await this.#move();
        await Promise.all(hosts().map((host) => this.#reach(host)));
      }
    });
    return this.#nextRound;
  }

  /** Waits until the host can use Services. It writes nothing, so it works with the API down. */
  async waitUntilServed(host: Host): Promise<void> {
    if (this.#port === 0) await this.#inTurn(() => this.#move());
    await this.#reach(host);
  }

  #inTurn(action: () => Promise<void>): Promise<void> {
    const round = this.#lastRound.then(action);
    this.#lastRound = round.catch(() => {});
    return round;
  }

  async #move(): Promise<void> {
    const port = ++this.#port;
    const common = { name: `p${port}`, protocol: 'TCP' };
    const slices = both(this.#backend.address).map((address) =>
      endpointSlice(NAME, { ports: [{ ...common, port: SERVER_PORT }], endpoints: [address] }),
    );
    const marker = service(NAME, { clusterIPs: both(ADDRESS), ports: [{ ...common, port }] });
    await Promise.all([marker, ...slices].map((object) => this.#source.apply(object)));
  }

  async #reach(host: Host): Promise<void> {
    for (const family of FAMILIES) {
      let timeoutMs = 50;
      await waitFor(`${host.name} to reach the newest Service over ${family}`, async () => {
        timeoutMs = Math.min(1.5 * timeoutMs, 2000);
        const outcome = await host.probe(tcp(ADDRESS[family], this.#port), { timeoutMs });
        if (outcome.verdict !== 'answered') throw new Error(JSON.stringify(outcome));
        return true;
      });
    }
  }
}
