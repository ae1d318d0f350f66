import { devNull } from 'node:os';
import { setTimeout as sleep } from 'node:timers/promises';
import { pino } from 'pino';
import { Registry } from 'prom-client';
import type { AgentConfig } from '../config/agent-config.ts';
import { counted } from '../counted.ts';
import { messageOf } from '../errors.ts';
import { openSource } from '../kube/open.ts';
import type { Source } from '../kube/source.ts';
import { ClusterStore } from '../kube/store.ts';
import { failure, type Finding, ok, skipped, warning } from './finding.ts';

const POLL_MS = 50;
/** Long enough for the source to try its other servers. */
const FAILING_MS = 2000;
const LISTING_MS = 40_000;

export interface ClusterView {
  readonly findings: readonly Finding[];
  /** Undefined if the cluster could not be listed. */
  readonly store?: ClusterStore;
}

/** Lists the cluster just as the agent would, with the same code and credentials. */
export async function viewCluster(config: AgentConfig): Promise<ClusterView> {
  const { source: from } = config;
  if (
    from.kind === 'api' &&
    !from.kubeconfig &&
    from.masters.length === 0 &&
    !process.env.KUBERNETES_SERVICE_HOST
  ) {
    return {
      findings: [skipped('no cluster was named', "pass the agent's --config or --kubeconfig")],
    };
  }

  const store = new ClusterStore();
  // The agent's snapshot must be neither trusted nor replaced. No file can lie under this path.
  const stateDir = devNull;
  let source: Source | undefined;
  try {
    source = await openSource(
      { ...config, stateDir },
      { store, log: pino({ enabled: false }), registry: new Registry() },
    );
    await settled(source, store);
    return judge(config, source, store);
  } catch (error) {
    return { findings: [failure(messageOf(error), 'give doctor the flags that the agent has')] };
  } finally {
    await source?.stop();
  }
}

async function settled(source: Source, store: ClusterStore): Promise<void> {
  let failingMs = 0;
  for (let waitedMs = 0; waitedMs < LISTING_MS && failingMs < FAILING_MS; waitedMs += POLL_MS) {
    if (store.completeness === 'complete') return;
    failingMs = source.status().lastError === undefined ? 0 : failingMs + POLL_MS;
    await sleep(POLL_MS);
  }
}

function judge(config: AgentConfig, source: Source, store: ClusterStore): ClusterView {
  const { kind, location, lastError } = source.status();
  if (store.completeness !== 'complete' || lastError !== undefined) {
    const fix =
      kind === 'api'
        ? "check the server's address, which must not be a ClusterIP, and that the account has the role system:node-proxier"
        : 'correct the file';
    return { findings: [failure(`cannot list ${location}: ${lastError ?? 'no answer'}`, fix)] };
  }
  const findings = [ok(`listed ${counted(store.services.size, 'Service')} from ${location}`)];
  if (kind === 'api' && !store.node) {
    findings.push(
      warning(
        `there is no Node named ${config.nodeName}`,
        'set --hostname-override to the name in "kubectl get nodes"',
      ),
    );
  }
  return { findings, store };
}
