import type { AgentConfig } from '../config/agent-config.ts';
import { type Clock, systemClock } from './clock.ts';
import type { SourceContext } from './context.ts';
import { monitorFreshness } from './freshness.ts';
import type { Source } from './source.ts';

/**
 * Starts filling the store. Rejects only for a mistake in the set-up, such as a missing folder or
 * kubeconfig; it does not wait for data, which `store.completeness` announces.
 */
export async function openSource(
  config: Pick<AgentConfig, 'source' | 'nodeName' | 'stateDir' | 'allowExternalIPs'>,
  parts: Pick<SourceContext, 'store' | 'log' | 'registry'>,
  clock: Clock = systemClock,
): Promise<Source> {
  const { nodeName, stateDir, allowExternalIPs } = config;
  const context = { ...parts, clock, nodeName, stateDir, allowExternalIPs };
  const source = await openKind(config.source, context);
  const stopMonitor = monitorFreshness(source, context);
  return {
    status: () => source.status(),
    report: (event) => source.report(event),
    stop: () => {
      stopMonitor();
      return source.stop();
    },
  };
}

async function openKind(config: AgentConfig['source'], context: SourceContext): Promise<Source> {
  if (config.kind === 'manifests') {
    const { openManifestSource } = await import('./manifests/manifest-source.ts');
    return openManifestSource(config.directory, context);
  }
  const { ApiSource } = await import('./api/api-source.ts');
  return new ApiSource(config, context);
}
