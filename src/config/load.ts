import { hostname } from 'node:os';
import type { AgentConfig } from './agent-config.ts';
import { AGENT_FLAGS } from './agent-flags.ts';
import { algorithmOf } from './algorithm.ts';
import { type GivenFlags, parseFlags } from './flags.ts';
import { argumentsOfPodAgent, readPodConfig } from './pod.ts';
import { readConfigFile } from './read-config.ts';
import { type Merged, mergeOptions, toAgentConfig } from './resolve.ts';
import { path } from './values.ts';

type Given = GivenFlags<typeof AGENT_FLAGS>;
type Places = Readonly<Record<'bpf-root' | 'api-socket', string>>;

export interface LoadedConfig extends Merged {
  readonly config: AgentConfig;
  readonly warnings: readonly string[];
}

/** `root` is where the pod's mounts are looked for. */
export async function loadConfig(given: Given, places: Places, root = '/'): Promise<LoadedConfig> {
  const pod = given['pod-config'] ? await readPodConfig(root) : undefined;
  const file = given.config ? await readConfigFile(given.config) : pod?.file;
  const master = [...(pod?.masters ?? []), ...(given.master ?? [])];
  const merged = mergeOptions({ ...given, master }, file);
  const host = {
    hostname: hostname(),
    bpfRoot: places['bpf-root'],
    apiSocket: places['api-socket'],
  };
  const hasAddress = master.length > 0 || merged.options.kubeconfig !== '';
  const warnings = [
    hasAddress ? undefined : pod?.noAddressWarning,
    ...(file?.warnings ?? []),
    algorithmOf(merged.options).warning,
  ].filter((warning) => warning !== undefined);
  return { ...merged, config: toAgentConfig(merged.options, host), warnings };
}

/** For `doctor`. In the agent's pod, it starts from the agent's own command line. */
export async function loadConfigLikeAgent(
  given: Given,
  places: Places,
  root = '/',
): Promise<LoadedConfig> {
  const place = { type: path('PATH'), help: '' };
  const flags = { ...AGENT_FLAGS, 'bpf-root': place, 'api-socket': place };
  const merged = { ...parseFlags(flags, (await argumentsOfPodAgent(root)) ?? []).given, ...given };
  return loadConfig(merged, { ...places, ...merged }, root);
}
