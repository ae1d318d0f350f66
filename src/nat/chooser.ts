import type { Registry } from 'prom-client';
import type { AgentConfig, NatMode } from '../config/agent-config.ts';
import type { Source } from '../kube/source.ts';
import type { ClusterStore } from '../kube/store.ts';

export interface NatChooserOptions {
  readonly config: AgentConfig;
  readonly store: ClusterStore;
  readonly source: Pick<Source, 'report'>;
  readonly registry: Registry;
  readonly datapath: {
    /** How new connections are translated just now. An adopted datapath keeps its mode. */
    readonly natMode: NatMode;
    setNatMode(mode: NatMode): Promise<void>;
  };
}

export interface NatStatus {
  readonly mode: NatMode;
  readonly setting: AgentConfig['nat'];
  /** What on the node needs netfilter NAT, whichever mode is in use. */
  readonly reasons: string[];
}

/** Decides how the node translates. */
export class NatChooser {
  readonly #options: NatChooserOptions;

  constructor(options: NatChooserOptions) {
    this.#options = options;
  }

  /** Resolves once the first choice is in force, and goes on choosing until `signal` aborts. */
  async start(signal: AbortSignal): Promise<void> {
    const { config, datapath } = this.#options;
    if (!signal.aborted && config.nat !== 'auto') await datapath.setNatMode(config.nat);
  }

  status(): NatStatus {
    const { config, datapath } = this.#options;
    return { mode: datapath.natMode, setting: config.nat, reasons: [] };
  }
}
