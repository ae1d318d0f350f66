import { hostname } from 'node:os';
import type { AgentConfig } from './agent-config.ts';
import type { AGENT_FLAGS } from './agent-flags.ts';
import { algorithmOf } from './algorithm.ts';
import type { GivenFlags } from './flags.ts';
import { readConfigFile } from './read-config.ts';
import { type Merged, mergeOptions, toAgentConfig } from './resolve.ts';

export interface LoadedConfig extends Merged {
  readonly config: AgentConfig;
  readonly warnings: readonly string[];
}

export async function loadConfig(
  given: GivenFlags<typeof AGENT_FLAGS>,
  places: Readonly<Record<'bpf-root' | 'api-socket', string>>,
): Promise<LoadedConfig> {
  const file = given.config ? await readConfigFile(given.config) : undefined;
  const merged = mergeOptions(given, file);
  const host = {
    hostname: hostname(),
    bpfRoot: places['bpf-root'],
    apiSocket: places['api-socket'],
  };
  const { warning = [] } = algorithmOf(merged.options);
  const warnings = [file?.warnings ?? [], warning].flat();
  return { ...merged, config: toAgentConfig(merged.options, host), warnings };
}
