import { generateKeyPairSync, randomUUID } from 'node:crypto';
import { writeFileSync } from 'node:fs';
import { isIP } from 'node:net';
import { join } from 'node:path';
import { run } from '../process.ts';
import { scratchDirectory } from '../sandbox.ts';

export interface Certificates {
  readonly caFile: string;
  readonly certFile: string;
  readonly keyFile: string;
}

/** A new authority, and a serving certificate from it for these names and addresses. */
export async function makeCertificates(hosts: readonly string[]): Promise<Certificates> {
  const directory = scratchDirectory('certificates');
  const issue = async (name: string, ...options: string[]): Promise<[string, string]> => {
    const [cert, key] = [join(directory, `${name}.crt`), join(directory, `${name}.key`)];
    const request = 'openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256';
    const subject = `/CN=${name}-${randomUUID()}`;
    await run([...request.split(' '), '-subj', subject, '-out', cert, '-keyout', key, ...options]);
    return [cert, key];
  };
  const names = hosts.map((host) => `${isIP(host) ? 'IP' : 'DNS'}:${host}`).join(',');
  const [caFile, caKey] = await issue('ca');
  const [certFile, keyFile] = await issue(
    'server',
    ...['-CA', caFile, '-CAkey', caKey],
    ...['-addext', `subjectAltName=${names}`, '-addext', 'basicConstraints=CA:FALSE'],
  );
  return { caFile, certFile, keyFile };
}

export interface Accounts {
  readonly adminToken: string;
  /** Kubernetes binds this user to the role `system:node-proxier`, and to no other. */
  readonly proxyToken: string;
  readonly tokenAuthFile: string;
  readonly serviceAccountKeyFile: string;
}

export function makeAccounts(): Accounts {
  const directory = scratchDirectory('accounts');
  const accounts = {
    adminToken: randomUUID(),
    proxyToken: randomUUID(),
    tokenAuthFile: join(directory, 'tokens.csv'),
    serviceAccountKeyFile: join(directory, 'service-account.key'),
  };
  writeFileSync(
    accounts.tokenAuthFile,
    `${accounts.adminToken},admin,1,system:masters\n${accounts.proxyToken},system:kube-proxy,2\n`,
  );
  const { privateKey } = generateKeyPairSync('ec', { namedCurve: 'P-256' });
  writeFileSync(accounts.serviceAccountKeyFile, privateKey.export({ type: 'sec1', format: 'pem' }));
  return accounts;
}

/** Writes a kubeconfig that refers to its token and authority by path, as kubeadm's does. */
export function writeKubeconfig(server: string, caFile: string, token: string): string {
  const directory = scratchDirectory('kubeconfig');
  const [file, tokenFile] = [join(directory, 'kubeconfig'), join(directory, 'token')];
  const kubeconfig = {
    apiVersion: 'v1',
    kind: 'Config',
    clusters: [{ name: 'lab', cluster: { server, 'certificate-authority': caFile } }],
    users: [{ name: 'lab', user: { tokenFile } }],
    contexts: [{ name: 'lab', context: { cluster: 'lab', user: 'lab' } }],
    'current-context': 'lab',
  };
  writeFileSync(tokenFile, token);
  writeFileSync(file, JSON.stringify(kubeconfig));
  return file;
}
