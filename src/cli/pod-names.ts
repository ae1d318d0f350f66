import { withAgent } from '../api/client.ts';
import type { ServiceRates } from '../datapath/observe/rates.ts';
import { HoldfastError } from '../errors.ts';
import { joinHostPort } from '../net/address.ts';

/** A reading must not wait long for names: Services past this many get theirs in the next. */
const SERVICES_PER_READING = 200;
const TIMEOUT_MS = 2000;

/** The pods behind backends. The kernel knows only addresses, so these come from the agent, if it is up. */
export class PodNames {
  readonly #socket: string;
  readonly #pods = new Map<string, string>();
  readonly #askedAt = new Map<string, number>();

  constructor(socket: string) {
    this.#socket = socket;
  }

  of(service: string, backend: string): string | undefined {
    return this.#pods.get(`${service} ${backend}`) || undefined;
  }

  /** Asks first about the Services that it has gone longest without. */
  async refresh(rows: readonly ServiceRates[]): Promise<void> {
    const services = [...new Set(rows.map(({ service }) => service))]
      .sort((a, b) => (this.#askedAt.get(a) ?? 0) - (this.#askedAt.get(b) ?? 0))
      .slice(0, SERVICES_PER_READING);
    try {
      await withAgent(this.#socket, async (agent) => {
        for (const name of services) {
          this.#askedAt.set(name, performance.now());
          const { service } = await agent.getService({ name }, { timeoutMs: TIMEOUT_MS });
          for (const { address, port, pod } of service?.ports.flatMap((one) => one.endpoints) ??
            []) {
            this.#pods.set(`${name} ${joinHostPort(address, port)}`, pod);
          }
        }
      });
    } catch (error) {
      if (!(error instanceof HoldfastError)) throw error;
    }
  }
}
