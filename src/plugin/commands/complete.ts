import type { V1ObjectMeta } from '@kubernetes/client-node';
import { complete } from '../../cli/completion.ts';
import { print } from '../../cli/output.ts';
import { parseFlags, withDefaults } from '../../config/flags.ts';
import { printable } from '../../printable.ts';
import { Api, type Resource } from '../cluster/api.ts';
import { loadKubeconfig } from '../cluster/kubeconfig.ts';
import { definePluginCommand, KUBECTL_FLAGS } from '../command.ts';

/** Cobra's directive for "offer no file names". */
const NO_FILES = ':4';
const TIMEOUT_MS = 3000;

export default definePluginCommand({
  flags: {},
  args: [{ name: 'WORD', optional: true, repeated: true }],
  async run({ args, program }) {
    // A cluster that cannot be asked offers nothing.
    const words = await complete(program, args, lookUp).catch(() => []);
    await print([...words.map(printable), NO_FILES].join('\n'));
  },
});

async function lookUp(wanted: string, before: readonly string[]): Promise<string[]> {
  const isRelevant = (word = ''): boolean => /^(-n|--namespace|--context|--kubeconfig)$/.test(word);
  const { given } = parseFlags(
    KUBECTL_FLAGS,
    before.filter((word, i) => isRelevant(word) || isRelevant(before[i - 1])),
  );
  const flags = { ...withDefaults(KUBECTL_FLAGS, given), 'request-timeout': TIMEOUT_MS };
  if (wanted === '--context') return loadKubeconfig(flags).contexts.map(({ name }) => name);

  const api = new Api(flags);
  const names = async (resource: Resource, namespace?: string): Promise<string[]> => {
    const options = { namespace, metadataOnly: true };
    const objects = await api.list<{ metadata: V1ObjectMeta }>(resource, options);
    return objects.map(({ metadata }) => metadata.name ?? '');
  };
  if (wanted === 'SERVICE') return names('services', api.namespace);
  if (wanted === '--via') return names('nodes');
  if (wanted.endsWith('namespace')) return names('namespaces');
  if (wanted !== 'CLIENT') return [];
  const [pods, nodes] = await Promise.all([
    names('pods', api.namespace),
    names('nodes').catch(() => []),
  ]);
  return [...pods, ...nodes.map((name) => `node/${name}`)];
}
