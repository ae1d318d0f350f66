import { existsSync, readFileSync } from 'node:fs';
import { homedir } from 'node:os';
import { delimiter, dirname, join, resolve } from 'node:path';
import { KubeConfig } from '@kubernetes/client-node/dist/config.js';
import { load } from 'js-yaml';
import { HoldfastError, messageOf } from '../../errors.ts';
import type { KubectlFlags } from '../command.ts';

interface RawKubeconfig {
  readonly users?: readonly { name: string; user?: { tokenFile?: string } }[] | null;
}

/** Merges as kubectl does: missing files are passed over, and the first to define a name wins. */
export function loadKubeconfig({ kubeconfig, context }: KubectlFlags): KubeConfig {
  const listed = process.env.KUBECONFIG || join(homedir(), '.kube', 'config');
  const files = kubeconfig
    ? [kubeconfig]
    : listed.split(delimiter).filter((file) => existsSync(file));
  const config = new KubeConfig();
  if (files.length === 0) {
    if (!process.env.KUBERNETES_SERVICE_HOST) {
      throw new HoldfastError('environment', `there is no kubeconfig at ${listed}`);
    }
    config.loadFromCluster();
    return config;
  }
  const parts = files.map(readKubeconfig);
  config.loadFromOptions({
    clusters: parts.flatMap(({ clusters }) => clusters),
    contexts: parts.flatMap(({ contexts }) => contexts),
    users: parts.flatMap(({ users }) => users),
    currentContext: context ?? parts.find((part) => part.currentContext)?.currentContext ?? '',
  });
  return config;
}

function readKubeconfig(file: string): KubeConfig {
  const config = new KubeConfig();
  try {
    config.loadFromFile(file, { onInvalidEntry: 'filter' });
    // The library overlooks `tokenFile`.
    const { users } = load(readFileSync(file, 'utf8')) as RawKubeconfig;
    config.users = config.users.map((user) => {
      const tokenFile = users?.find(({ name }) => name === user.name)?.user?.tokenFile;
      const path = tokenFile && resolve(dirname(file), tokenFile);
      return path && existsSync(path)
        ? { ...user, token: readFileSync(path, 'utf8').trim() }
        : user;
    });
  } catch (cause) {
    // The rest of a YAML error quotes the file, which holds credentials.
    const [reason = ''] = messageOf(cause).split('\n');
    throw new HoldfastError('bad-input', `cannot read ${file}: ${reason}`, { cause });
  }
  return config;
}
