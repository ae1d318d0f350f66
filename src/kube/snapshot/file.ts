// A snapshot file is gzipped JSON lines: a header, then one trimmed object a line. Gzip's own
// checksum and length reveal damage.
import { createReadStream, createWriteStream } from 'node:fs';
import { mkdir, open, rename, rm } from 'node:fs/promises';
import { dirname } from 'node:path';
import { Writable } from 'node:stream';
import { pipeline } from 'node:stream/promises';
import { constants, createGunzip, createGzip } from 'node:zlib';
import { hasErrno, HoldfastError, messageOf } from '../../errors.ts';
import { type Content, emptyContent } from '../content.ts';
import { LineSplitter } from '../lines.ts';
import type { EndpointSlice, Node, Service } from '../objects.ts';
import { DRAFT_SUFFIX } from './paths.ts';

/** Raise this whenever a type in objects.ts changes. */
export const SNAPSHOT_VERSION = 1;
const FORMAT = 'holdfast-snapshot';
const BATCH_CHARACTERS = 64 * 1024;

export interface Snapshot {
  /** Whose objects these are: a node's name, or a manifest's path. */
  readonly origin: string;
  /** When they were last known to be right, in milliseconds since the epoch. */
  readonly takenAt: number;
  readonly content: Content;
}

interface Header {
  readonly format: string;
  readonly version: number;
  readonly origin: string;
  readonly takenAt: string;
}

type Line = { service: Service } | { slice: EndpointSlice } | { node: Node };

/** After a crash or a power cut at any moment, `path` holds the old snapshot or the new one. */
export async function writeSnapshot(path: string, snapshot: Snapshot): Promise<void> {
  const draft = path + DRAFT_SUFFIX;
  await mkdir(dirname(path), { recursive: true, mode: 0o700 });
  try {
    const gzip = createGzip({ level: constants.Z_BEST_SPEED });
    await pipeline(encode(snapshot), gzip, createWriteStream(draft, { mode: 0o600 }));
    await flushToDisk(draft);
    await rename(draft, path);
  } finally {
    await rm(draft, { force: true });
  }
  await flushToDisk(dirname(path));
}

/** Undefined if there is no such file. Throws if it is damaged, or is not of this `origin`. */
export async function readSnapshot(path: string, origin: string): Promise<Snapshot | undefined> {
  const content = emptyContent();
  let takenAt: number | undefined;
  try {
    const lines = new LineSplitter();
    // A pipeline that ended in gunzip would resolve before the end of the file had been checked.
    const reader = new Writable({
      write(chunk: Buffer, _encoding, done): void {
        try {
          for (const line of lines.push(chunk)) {
            if (takenAt === undefined) takenAt = checkHeader(JSON.parse(line) as Header, origin);
            else add(content, JSON.parse(line) as Line);
          }
          done();
        } catch (error) {
          done(error as Error);
        }
      },
    });
    await pipeline(createReadStream(path), createGunzip(), reader);
    if (takenAt === undefined) throw new Error('it is empty');
    return { origin, takenAt, content };
  } catch (cause) {
    if (hasErrno(cause, 'ENOENT')) return undefined;
    throw new HoldfastError('bad-input', `cannot use ${path}: ${messageOf(cause)}`, { cause });
  }
}

function* encode({ origin, takenAt, content }: Snapshot): Generator<string> {
  const time = new Date(takenAt).toISOString();
  const header: Header = { format: FORMAT, version: SNAPSHOT_VERSION, origin, takenAt: time };
  let batch = `${JSON.stringify(header)}\n`;
  for (const line of linesOf(content)) {
    batch += `${JSON.stringify(line)}\n`;
    if (batch.length < BATCH_CHARACTERS) continue;
    yield batch;
    batch = '';
  }
  yield batch;
}

function* linesOf({ services, slices, node }: Content): Generator<Line> {
  if (node) yield { node };
  for (const service of services.values()) yield { service };
  for (const slice of slices.values()) yield { slice };
}

function add(content: Content, line: Line): void {
  if ('service' in line) content.services.set(line.service.key, line.service);
  else if ('slice' in line) content.slices.set(line.slice.key, line.slice);
  else content.node = line.node;
}

function checkHeader(header: Header, origin: string): number {
  const takenAt = Date.parse(header.takenAt);
  if (header.format !== FORMAT) throw new Error('it is not a snapshot');
  if (header.version !== SNAPSHOT_VERSION) {
    throw new Error(`its version is ${header.version}, and this build reads ${SNAPSHOT_VERSION}`);
  }
  if (header.origin !== origin) throw new Error(`it was made for ${JSON.stringify(header.origin)}`);
  if (Number.isNaN(takenAt)) throw new Error('it has no date');
  return takenAt;
}

async function flushToDisk(path: string): Promise<void> {
  const handle = await open(path);
  await handle.sync().finally(() => handle.close());
}
