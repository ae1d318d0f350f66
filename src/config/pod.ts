// Where the shipped pod finds its settings, with --pod-config. See docs/install.md.
import { mkdir, readdir, readFile, rename, stat, writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import { HoldfastError, messageOf } from '../errors.ts';
import { AGENT_FLAGS } from './agent-flags.ts';
import type { ConfigFile } from './config-file.ts';
import { wrongValue } from './flags.ts';
import { readConfigFile } from './read-config.ts';
import { parseYaml } from './yaml.ts';

/** The mounts of the ConfigMaps "holdfast" and "kube-proxy". Either may be empty. */
const OWN = 'etc/holdfast';
const INHERITED = 'etc/kube-proxy';
/** The node's copy of kube-proxy's ConfigMap, which outlives the ConfigMap. */
const KEPT = 'var/lib/holdfast/kube-proxy';
/** Where kubeadm's config.conf expects its kubeconfig. In the image this is a link to the copy. */
const KUBEADM_KUBECONFIG = '/var/lib/kube-proxy/kubeconfig.conf';

const NO_ADDRESS =
  "The API server's real address is unknown: this node has never seen kubeadm's kube-proxy " +
  'ConfigMap. Trying the `kubernetes` ClusterIP, which a new node cannot reach. Set the Helm value ' +
  'apiServers, or run this, and restart: kubectl -n kube-system create configmap holdfast ' +
  '--from-literal=api-servers=https://HOST:6443';

export interface PodConfig {
  readonly file: ConfigFile | undefined;
  readonly masters: readonly string[];
  /** For a caller that has no other source of an address. */
  readonly noAddressWarning: string | undefined;
}

/** Holdfast's ConfigMap, merged over kube-proxy's. Writes nothing. */
export async function readPodConfig(root = '/'): Promise<PodConfig> {
  const find = async (name: string, ...folders: string[]): Promise<string | undefined> => {
    for (const folder of folders)
      if (await hasContent(join(root, folder, name))) return join(root, folder, name);
    return undefined;
  };
  const layers = [await find('config.conf', INHERITED, KEPT), await find('config.conf', OWN)];
  const [lowest, ...higher] = layers.filter((path) => path !== undefined);
  let file = lowest === undefined ? undefined : await readConfigFile(lowest, ...higher);

  const kubeconfig = await find('kubeconfig.conf', INHERITED, KEPT);
  if (file?.settings.kubeconfig === KUBEADM_KUBECONFIG && kubeconfig) {
    // The link leads nowhere until an agent has made the copy, and `doctor` may come first.
    const kept = await find('kubeconfig.conf', KEPT);
    file = { ...file, settings: { ...file.settings, kubeconfig: kept ?? kubeconfig } };
  }

  const source = (await find('api-servers', OWN)) ?? kubeconfig;
  const masters = source === undefined ? [] : await serversIn(source, source === kubeconfig);
  return { file, masters, noAddressWarning: masters.length === 0 ? NO_ADDRESS : undefined };
}

/** Copies kube-proxy's ConfigMap to the node, so that deleting it changes nothing there. */
export async function keepKubeProxyConfig(root = '/'): Promise<void> {
  const [from, to] = [join(root, INHERITED), join(root, KEPT)];
  const draft = join(to, '.draft');
  try {
    await mkdir(to, { recursive: true });
    for (const name of await readdir(from).catch(() => [])) {
      if (name.startsWith('.') || !(await hasContent(join(from, name)))) continue;
      await writeFile(draft, await readFile(join(from, name)), { flush: true });
      await rename(draft, join(to, name));
    }
  } catch (cause) {
    const message = `cannot keep a copy of kube-proxy's ConfigMap: ${messageOf(cause)}`;
    throw new HoldfastError('environment', message, { cause });
  }
}

/** The agent's flags, if it is this container's first process, as in the shipped pod. */
export async function argumentsOfPodAgent(root = '/'): Promise<string[] | undefined> {
  const words = (await readFile(join(root, 'proc/1/cmdline'), 'utf8').catch(() => '')).split('\0');
  const program = words.findIndex((word) => /(^|\/)holdfast$/.test(word));
  return program >= 0 && words[program + 1] === 'agent' ? words.slice(program + 2, -1) : undefined;
}

async function serversIn(path: string, isKubeconfig: boolean): Promise<readonly string[]> {
  const { type } = AGENT_FLAGS.master;
  try {
    const text = await readFile(path, 'utf8');
    const list = (isKubeconfig ? clusterServers(text) : text.split(/[\s,]+/))
      .filter(Boolean)
      .join(',');
    const servers = type.parse(list);
    if (servers) return servers;
    throw new Error(wrongValue('the address', list, type.expected));
  } catch (cause) {
    throw new HoldfastError('bad-input', `${path}: ${messageOf(cause)}`, { cause });
  }
}

function clusterServers(kubeconfig: string): (string | undefined)[] {
  type Kubeconfig = { clusters?: { cluster?: { server?: string } }[] } | null;
  const [document] = parseYaml(kubeconfig, () => undefined) as Kubeconfig[];
  return document?.clusters?.map(({ cluster }) => cluster?.server) ?? [];
}

async function hasContent(path: string): Promise<boolean> {
  const stats = await stat(path).catch(() => undefined);
  return stats !== undefined && stats.isFile() && stats.size > 0;
}
