// The ports that Holdfast shares with kube-proxy. Only one of the two can hold each.
import type { AgentConfig, ListenAddress } from '../config/agent-config.ts';
import { HEALTHZ_PORT, METRICS_PORT } from '../config/kube-proxy-settings.ts';
import { HoldfastError } from '../errors.ts';
import { log } from '../log.ts';
import { type Handler, Listener } from './listener.ts';

/**
 * - `all`: each port is taken as soon as it is free.
 * - `health`: the metrics port is left free, which is how a returning kube-proxy is seen from a pod.
 * - `own`: only ports that cannot be kube-proxy's, lest one is taken while it restarts.
 */
export type PortClaim = 'all' | 'health' | 'own';

export interface SharedPort {
  readonly role: 'health' | 'metrics';
  readonly where: ListenAddress;
  readonly handler: Handler;
  /** Called if it cannot be bound at once. */
  readonly failed: (failure: string) => void;
}

export class SharedPorts {
  readonly #ports: readonly SharedPort[];
  readonly #hardFail: boolean;
  readonly #listeners = new Map<SharedPort, Listener>();

  constructor(ports: readonly SharedPort[], config: Pick<AgentConfig, 'bindAddressHardFail'>) {
    this.#ports = ports;
    this.#hardFail = config.bindAddressHardFail;
  }

  holds(port: number): boolean {
    return [...this.#listeners].some(
      ([{ where }, each]) => where.port === port && each.isListening,
    );
  }

  /** Does not wait for a port that is taken. It fails only under `--bind-address-hard-fail`. */
  async claim(claim: PortClaim): Promise<void> {
    for (const port of this.#ports) {
      const isClaimed = claim === 'all' || (claim === 'health' && port.role === 'health');
      const isKubeProxys = [HEALTHZ_PORT, METRICS_PORT].includes(port.where.port);
      const failure = isClaimed || !isKubeProxys ? await this.#open(port) : undefined;
      if (!isClaimed && (isKubeProxys || !this.holds(port.where.port))) this.#close(port);
      else if (failure !== undefined) this.#wait(port, failure);
    }
  }

  close(): void {
    for (const port of this.#ports) this.#close(port);
  }

  async #open(port: SharedPort): Promise<string | undefined> {
    if (this.#listeners.has(port)) return undefined;
    const listener = new Listener(port.where, port.handler, { dualStack: true });
    this.#listeners.set(port, listener);
    return listener.start();
  }

  #wait({ failed }: SharedPort, failure: string): void {
    failed(failure);
    if (this.#hardFail) {
      const advice = 'Free it, or drop --bind-address-hard-fail to wait for it';
      throw new HoldfastError('conflict', `${failure}. ${advice}`);
    }
    log.info({ reason: failure }, 'Waiting for a port; this is expected while kube-proxy runs');
  }

  #close(port: SharedPort): void {
    this.#listeners.get(port)?.close();
    this.#listeners.delete(port);
  }
}
