import { writeFile } from 'node:fs/promises';
import { hostname } from 'node:os';
import { AGENT_FLAGS } from '../../config/agent-flags.ts';
import { algorithmOf } from '../../config/algorithm.ts';
import { mergeOptions, toAgentConfig } from '../../config/resolve.ts';
import { watchConfigFile } from '../../config/watch-config.ts';
import { HoldfastError, messageOf } from '../../errors.ts';
import { VERSION } from '../../version.ts';
import { defineCommand, type Invocation } from '../command.ts';
import { exitWith } from '../exit.ts';
import { print } from '../output.ts';

export default defineCommand({
  flags: AGENT_FLAGS,
  details: `Traffic goes on flowing when the agent exits; "holdfast uninstall" stops it. Flags of kube-proxy
that are not listed here are accepted, and logged as ignored.

Examples:
  holdfast agent --config /var/lib/kube-proxy/config.conf --hostname-override "$NODE_NAME"
  holdfast agent --manifests /etc/holdfast/services`,

  run,
});

// Kept out of `export default`, inside which tsc does not rewrite the paths of dynamic imports.
async function run({ flags, given }: Invocation<typeof AGENT_FLAGS>): Promise<void> {
  if (flags.version && flags.version !== 'false') return print(`holdfast ${VERSION}`);

  const path = flags.config;
  const file = path
    ? await (await import('../../config/read-config.ts')).readConfigFile(path)
    : undefined;
  const { options, ignored, overridden } = mergeOptions(given, file);
  const config = toAgentConfig(options, {
    hostname: hostname(),
    bpfRoot: flags['bpf-root'],
    apiSocket: flags['api-socket'],
  });

  const { configureLog, log } = await import('../../log.ts');
  configureLog(config.logging);
  for (const warning of file?.warnings ?? []) log.warn(warning);
  const { warning } = algorithmOf(options);
  if (warning) log.warn(warning);
  if (overridden.length > 0) log.warn({ flags: overridden }, '--config replaces these flags');
  if (ignored.length > 0) log.warn({ settings: ignored }, 'Ignoring settings with no meaning here');

  if (options['write-config-to']) {
    const { formatConfigFile } = await import('../../config/config-file.ts');
    return writeFile(options['write-config-to'], formatConfigFile(options)).catch(
      (cause: unknown) => {
        throw new HoldfastError(
          'environment',
          `cannot write the configuration: ${messageOf(cause)}`,
        );
      },
    );
  }

  if (path) {
    await watchConfigFile(path, () => {
      exitWith(
        new HoldfastError('conflict', `${path} has changed: start the agent again to apply it`),
      );
    });
  }
  const { runAgent } = await import('../../agent/run.ts');
  await runAgent(config);
}
