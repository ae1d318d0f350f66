// The take-over in reverse: leave new connections to kube-proxy, wait for ours to end, then detach.
import { setTimeout as sleep } from 'node:timers/promises';
import { formatDuration } from '../config/duration.ts';
import { counted } from '../counted.ts';
import { PinnedDatapath } from '../datapath/loader/pinned.ts';
import { requireThisNetns } from '../datapath/loader/generation.ts';
import { exists, PinFolder } from '../datapath/bpf/pins.ts';
import { requireBpffs, requirePrivileges } from '../datapath/loader/preflight.ts';
import { forgetFlows, removeDatapath, startDraining } from '../datapath/loader/remove.ts';
import { FlowState, Protocol, Role } from '../datapath/maps/layout.gen.ts';
import type { Tables } from '../datapath/maps/table.ts';
import { HoldfastError } from '../errors.ts';
import { isProbe } from '../model/probe-ports.ts';
import { type Family, familyOf } from '../net/address.ts';
import { type Netfilter, readNetfilter } from './netfilter.ts';
import { isKubeProxyTable, listNftTables, NFT_FAMILIES, removeKeepNatTables } from './nftables.ts';
import { awaitsFirstSync, findKubeProxy } from './presence.ts';

const POLL_MS = 500;
/** kube-proxy tries for its ports every 5 s, and until it has them a pod cannot see it. */
const APPEAR_MS = 7000;
const FIRST_SYNC_MS = 300_000;
/** A flow with no connection to close is over once it has been silent for this long. */
const SILENCE_MS = 2000;
const PROGRESS_MS = 10_000;

export interface HandBackOptions {
  readonly bpfRoot: string;
  /** Do not ask whether kube-proxy is there to take over. */
  readonly force: boolean;
  readonly drainTimeoutMs: number;
  readonly onProgress: (message: string) => void;
}

export interface HandBackResult {
  /** False if there was nothing to remove. */
  readonly removed: boolean;
  /** Those still open at the end. Undefined if the flow table was not examined. */
  readonly connectionsCut?: number;
}

export async function handBack(options: HandBackOptions): Promise<HandBackResult> {
  requirePrivileges();
  requireBpffs(options.bpfRoot);
  const folder = new PinFolder(options.bpfRoot);
  if (!exists(folder.path)) return { removed: false };
  lock(folder);

  const datapath = openIfServing(folder, options);
  if (datapath) requireThisNetns(folder, datapath.manifest);
  if (datapath && !options.force) await waitForKubeProxy(datapath.tables, options);
  const connectionsCut = datapath && (await drain(datapath.tables, options));

  if (datapath) await forgetFlows(datapath.tables);
  await removeDatapath(folder);
  // Without nft, no take-over can have made such a table.
  await removeKeepNatTables(await listNftTables().catch(() => []));
  return { removed: true, connectionsCut };
}

function lock(folder: PinFolder): void {
  try {
    folder.lock();
  } catch (cause) {
    if (!(cause instanceof HoldfastError)) throw cause;
    const message = `the agent, or another uninstall, is using ${folder.path}. Stop the agent first: traffic goes on without it`;
    throw new HoldfastError('conflict', message, { cause });
  }
}

function openIfServing(
  folder: PinFolder,
  { bpfRoot, force }: HandBackOptions,
): PinnedDatapath | undefined {
  if (!exists(folder.current)) return undefined;
  try {
    const datapath = new PinnedDatapath(bpfRoot);
    for (const name of ['settings', 'services', 'flows']) datapath.map(name);
    return datapath;
  } catch (cause) {
    if (!(cause instanceof HoldfastError)) throw cause;
    if (force) return undefined;
    const message = `cannot drain, because the pins in ${folder.path} are incomplete or of an unknown layout. Use the version of Holdfast that made them, or --force to remove them at once`;
    throw new HoldfastError('conflict', message, { cause });
  }
}

async function waitForKubeProxy(
  { services }: Tables,
  { onProgress }: HandBackOptions,
): Promise<void> {
  const refusal = (why: string): HoldfastError =>
    new HoldfastError(
      'unavailable',
      `${why}, so Services would stop working. Nothing has changed. Start kube-proxy on this node, or use --force`,
    );
  const isRunning = async (): Promise<boolean> => (await findKubeProxy()) !== undefined;
  if (!(await until(isRunning, APPEAR_MS))) throw refusal('kube-proxy is not running');

  const families = new Set<Family>();
  for await (const batch of services.batches()) {
    for (const { key, value } of batch) if (!isProbe(value.id)) families.add(familyOf(key.address));
  }
  const isServing = async (): Promise<boolean> => {
    const netfilter = await readNetfilter();
    if ([...families].every((family) => hasRules(netfilter, family)))
      return !(await awaitsFirstSync());
    const [unreadable] = netfilter.unreadable;
    if (unreadable) throw refusal(`kube-proxy may have no rules (${unreadable})`);
    return false;
  };
  if (await isServing()) return;
  onProgress('Waiting for kube-proxy to write its rules');
  if (!(await until(isServing, FIRST_SYNC_MS))) throw refusal('kube-proxy has written no rules');
}

/** In every mode, these appear in the same transaction as the first Services. */
function hasRules({ ruleSets, nftTables }: Netfilter, family: Family): boolean {
  return (
    nftTables.some((table) => isKubeProxyTable(table) && table.family === NFT_FAMILIES[family]) ||
    ruleSets
      .flatMap((set) => (set.family === family ? set.tables : []))
      .some(({ name, chains }) => name === 'nat' && chains.get('KUBE-SERVICES')?.ruleCount)
  );
}

async function drain(
  tables: Tables,
  { drainTimeoutMs, onProgress }: HandBackOptions,
): Promise<number> {
  const deadline = performance.now() + drainTimeoutMs;
  startDraining(tables);
  await sleep(Math.min(SILENCE_MS, drainTimeoutMs));

  let nextReport = 0;
  for (;;) {
    const open = await countOpenFlows(tables);
    const now = performance.now();
    if (open === 0 || now >= deadline) return open;
    if (now >= nextReport) {
      nextReport = now + PROGRESS_MS;
      const left = formatDuration(Math.ceil((deadline - now) / 1000) * 1000);
      onProgress(`Waiting for ${counted(open, 'connection')} to end, for at most ${left}`);
    }
    await sleep(POLL_MS);
  }
}

async function countOpenFlows({ flows }: Tables): Promise<number> {
  const recently = process.hrtime.bigint() - BigInt(SILENCE_MS * 1e6);
  let open = 0;
  for await (const batch of flows.batches()) {
    for (const { key, value } of batch) {
      if (value.role !== Role.OWNER) continue;
      const connected =
        value.state === FlowState.ESTABLISHED || value.state === FlowState.HALF_CLOSED;
      if (value.seen > recently || (connected && key.protocol !== Protocol.UDP)) open++;
    }
  }
  return open;
}

async function until(condition: () => Promise<boolean>, timeoutMs: number): Promise<boolean> {
  const deadline = performance.now() + timeoutMs;
  while (!(await condition())) {
    if (performance.now() > deadline) return false;
    await sleep(POLL_MS);
  }
  return true;
}
