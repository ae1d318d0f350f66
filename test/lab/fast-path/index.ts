// Tells whether traffic is on the fast path by what netfilter sees, not by Holdfast's own counters.
import assert from 'node:assert/strict';
import { spawn } from 'node:child_process';
import { join } from 'node:path';
import { createInterface } from 'node:readline';
import type { TestContext } from 'node:test';
import { metric, withPins } from '../agent.ts';
import type { Connection, Host } from '../host.ts';
import type { LabNode } from '../node.ts';
import { PROJECT_ROOT } from '../sandbox.ts';
import type { RequestOptions, Target } from '../traffic/types.ts';
import { eventually } from '../wait.ts';

export const STREAM_PORT = 9000;
const STREAM = [process.execPath, join(PROJECT_ROOT, 'test/lab/fast-path/stream.js')];
const EXCHANGES = 60;
const counting = new WeakMap<LabNode, Promise<void>>();
let lastPort = 20_000;

/** TCP and UDP packets that have entered the node's netfilter, VXLAN's outer ones included. */
export async function stackPackets(node: LabNode): Promise<number> {
  const chain = `chain seen { type filter hook prerouting priority -400
    iif != lo meta l4proto { tcp, udp } counter accept
  }`;
  if (!counting.has(node)) counting.set(node, node.nft(`table inet stack {\n${chain}\n}`));
  await counting.get(node);
  const listing = await node.run(['nft', 'list', 'table', 'inet', 'stack']);
  return Number(/packets (\d+)/.exec(listing)?.[1]);
}

/** Waits until the agent has read the node's rules as they are now. */
export async function awaitShortFlows(node: LabNode): Promise<void> {
  // The agent handles events in order, so it has seen a change by the time it answers.
  await metric(node, 'holdfast_fast_path_packets_total');
  await eventually(() =>
    withPins(node, ({ fast_settings }) => {
      const { leasesShortFlows, checkedUntil } = fast_settings.get(0) ?? {};
      assert.ok(leasesShortFlows && checkedUntil);
    }),
  );
}

/** Makes so many round trips, and fails if one does. */
export type Talk = (exchanges: number) => Promise<unknown>;

export function talkOn(connection: Connection, options?: RequestOptions): Talk {
  return async (exchanges) => {
    for (let left = exchanges; left > 0; left--) {
      assert.equal((await connection.request(options)).verdict, 'answered');
    }
  };
}

/** For each node, the packets that crossed its stack in each round trip. */
export async function crossings(nodes: readonly LabNode[], talk: Talk): Promise<number[]> {
  const before = await Promise.all(nodes.map(stackPackets));
  await talk(EXCHANGES);
  const after = await Promise.all(nodes.map(stackPackets));
  return after.map((count, i) => (count - (before[i] ?? 0)) / EXCHANGES);
}

/**
 * Talks until the flow skips the stack of each node in both directions. No request may fail. `outer`
 * is how many of a tunnel's packets cross it in each round trip even so.
 */
export async function speedUp(
  nodes: readonly LabNode[],
  talk: Talk,
  what = '',
  outer = 0,
): Promise<void> {
  let seen: number[] = [];
  for (let round = 0; round < 30; round++) {
    seen = await crossings(nodes, talk);
    if (seen.every((each) => each < outer + 0.25)) return;
  }
  assert.fail(`${what} stayed on the stack: ${seen.join(' and ')} packets a round trip`);
}

/** The fields of the node's conntrack entry for a TCP connection from this port. */
export async function conntrackEntry(
  node: LabNode,
  port: number,
): Promise<{ state: string; seconds: number }> {
  const listing = await node.run(['conntrack', '-L', '-p', 'tcp', '--sport', String(port)]);
  const [, , seconds = '0', state = 'none'] = listing.split(/\s+/);
  return { state, seconds: Number(seconds) };
}

export async function serveStreams(host: Host): Promise<void> {
  await host.spawn([...STREAM, 'serve', String(STREAM_PORT)]).waitForOutput(/listening/);
}

export interface Stream {
  readonly port: number;
  /** Answers `ok`, an errno's name, or `silence` once `timeoutMs` has passed. See stream.js. */
  attempt(command: string, timeoutMs?: number): Promise<string>;
  run(command: string): Promise<void>;
  readonly talk: Talk;
}

/** It lasts until the test ends. */
export function dialStream(t: TestContext, host: Host, to: Target, port = ++lastPort): Stream {
  const [program = '', ...args] = host.enter([
    ...STREAM,
    'dial',
    to.address,
    `${to.port}`,
    `${port}`,
  ]);
  const child = spawn(program, args, { stdio: ['pipe', 'pipe', 'inherit'] });
  t.after(() => void child.kill());
  const answers: string[] = [];
  createInterface({ input: child.stdout }).on('line', (line) => answers.push(line));
  const attempt = (command: string, timeoutMs = 120_000): Promise<string> => {
    child.stdin.write(`${command}\n`);
    const next = (): string => answers.shift() ?? assert.fail();
    return eventually(next, { timeoutMs, intervalMs: 2 }).catch(() => 'silence');
  };
  const run = async (command: string): Promise<void> =>
    assert.equal(await attempt(command), 'ok', command);
  return { port, attempt, run, talk: (exchanges) => run(`talk ${exchanges}`) };
}
