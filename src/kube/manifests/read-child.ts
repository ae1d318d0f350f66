// The child process of read-aside.ts: a manifest on standard input, its objects on standard output.
import { buffer } from 'node:stream/consumers';
import { pipeline } from 'node:stream/promises';
import { encodeRecords } from '../snapshot/records.ts';
import type { ChildHeader } from './read-aside.ts';
import { readManifest } from './read.ts';

const [, , nodeName = ''] = process.argv;
const { content, problems, otherKinds } = await readManifest(await buffer(process.stdin), nodeName);
const header: ChildHeader = { problems, otherKinds: [...otherKinds] };
await pipeline(encodeRecords(header, content), process.stdout);
