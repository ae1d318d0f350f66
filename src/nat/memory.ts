// The choice of netfilter NAT outlasts a reboot, because the agent may start before the firewall.
import { mkdir, readFile, rename, rm, writeFile } from 'node:fs/promises';
import { join } from 'node:path';

const pathIn = (stateDir: string): string => join(stateDir, 'netfilter-nat');

/** The reason for which netfilter NAT was chosen, if it was. The file is that one line of text. */
export function recallNatChoice(stateDir: string): Promise<string | undefined> {
  return readFile(pathIn(stateDir), 'utf8').then(
    (text) => text.trim(),
    () => undefined,
  );
}

export async function rememberNatChoice(stateDir: string, reason: string): Promise<void> {
  const path = pathIn(stateDir);
  await mkdir(stateDir, { recursive: true, mode: 0o700 });
  await writeFile(`${path}.new`, `${reason}\n`);
  await rename(`${path}.new`, path);
}

export async function forgetNatChoice(stateDir: string): Promise<void> {
  await rm(pathIn(stateDir), { force: true });
}
