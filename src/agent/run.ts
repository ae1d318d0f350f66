import { once } from 'node:events';
import { setFlagsFromString } from 'node:v8';
import { Registry } from 'prom-client';
import { serveApi } from '../api/server.ts';
import type { AgentConfig } from '../config/agent-config.ts';
import { tuneKernel } from '../config/kernel-tuning.ts';
import { Datapath } from '../datapath/loader/datapath.ts';
import { registerDatapathMetrics } from '../datapath/observe/metrics.ts';
import { log } from '../log.ts';
import { startTakeOver } from '../migrate/take-over.ts';
import { openSource } from '../kube/open.ts';
import { ClusterStore } from '../kube/store.ts';
import { VERSION } from '../version.ts';
import { Agent } from './agent.ts';
import { adopt } from '../sync/audit.ts';
import { BpfMaps } from '../sync/writers/bpf-maps.ts';
import { NetfilterNat } from '../sync/writers/netfilter-nat.ts';
import { listenForProbes } from './probe/listeners.ts';

/** Runs until SIGTERM or SIGINT. Whenever and however it ends, nothing leaves the kernel. */
export async function runAgent(config: AgentConfig): Promise<void> {
  // Left alone, the young generation grows to 48 MiB during the first list and never shrinks.
  setFlagsFromString('--semi-space-growth-factor=1');
  // And the old one may grow to four times what is live, which a burst of changes soon fills.
  setFlagsFromString('--heap-growing-percent=20');
  const stopping = new AbortController();
  const { signal } = stopping;
  for (const name of ['SIGTERM', 'SIGINT']) process.once(name, () => stopping.abort(name));
  const stopped = once(signal, 'abort').then(() => undefined);
  log.info({ version: VERSION, node: config.nodeName }, 'Starting');

  const agent = await Promise.race([start(config, signal), stopped]);
  if (agent) await Promise.race([agent.serve(signal), stopped]);

  log.info({ signal: String(signal.reason) }, 'Exiting; the kernel goes on forwarding');
  agent?.sync.reconciler.stop();
  await agent?.parts.source.stop();
  // A kill at any moment is safe, so there is nothing else to wind down or to wait for.
  process.exit(0);
}

async function start(config: AgentConfig, signal: AbortSignal): Promise<Agent> {
  const registry = new Registry();
  const store = new ClusterStore();
  // The source comes first, so that the lists download while the programs load.
  const source = await openSource(config, { store, log, registry });
  const datapath = await Datapath.open(config, registry);
  registerDatapathMetrics(datapath, registry, config);
  const tables = new BpfMaps(datapath);
  const cache = await adopt(tables);
  const netfilter = new NetfilterNat({ config, registry, datapath, maps: tables, cache });
  const builtIn = await listenForProbes(cache, signal);

  const agent = new Agent({
    config,
    registry,
    store,
    source,
    datapath,
    tables,
    cache,
    netfilter,
    builtIn,
  });
  await serveApi(agent.apiContext, config.apiSocket, signal);
  await agent.health.listen();
  await tuneKernel(config.kernelTuning);
  startTakeOver({ config, source, isReady: () => agent.health.problems().length === 0 });
  return agent;
}
