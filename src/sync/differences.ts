// Where the kernel's tables differ from the model: whatever the planner would have to write.
import { createHash } from 'node:crypto';
import type { ServiceTables } from './writers/tables.ts';
import { formatId } from '../datapath/maps/codec.ts';
import type { Entry } from './plan/entries.ts';
import { MapCache } from './map-cache.ts';
import { planWrites } from './plan/plan.ts';
import { type Destination, formatDestination } from '../model/frontends.ts';
import type { ProxiedPort } from '../model/proxied-port.ts';
import { joinHostPort } from '../net/address.ts';
import { formatCidr } from '../net/cidr.ts';

const MAX_LISTED = 10;

/** `known` only says which keys to try. Every value is read from the kernel. */
export function differencesIn(port: ProxiedPort, tables: ServiceTables, known: MapCache): string[] {
  const writesFrom = (cached: MapCache): Entry[] =>
    planWrites(cached, new Map([[port.id, port]])).flatMap(({ entries }) => entries);

  const kernel = new MapCache();
  for (const entry of [...writesFrom(kernel), ...known.entriesOf(port.id)])
    kernel.set(tables.read(entry));

  const writes = writesFrom(kernel);
  const listed = writes.slice(0, MAX_LISTED).map((write) => contrast(kernel.current(write), write));
  return writes.length > MAX_LISTED
    ? [...listed, `and ${writes.length - MAX_LISTED} more`]
    : listed;
}

/** For a destination that the model gives to no Service. */
export function leftoverAt(destination: Destination, tables: ServiceTables): string[] {
  const wanted: Entry = { table: 'services', ...destination, value: undefined };
  const found = tables.read(wanted);
  return found.value ? [contrast(found, wanted)] : [];
}

function contrast(found: Entry, wanted: Entry): string {
  return `${found.table}: ${keyOf(found)} is ${valueOf(found)}, and should be ${valueOf(wanted)}`;
}

function keyOf(entry: Entry): string {
  switch (entry.table) {
    case 'services':
      return formatDestination(entry);
    case 'backends':
      return `slot ${entry.index} of the ${entry.scope} set`;
    case 'schedules':
      return `page ${entry.page} of ${formatId(entry.id)}`;
    case 'members':
      return joinHostPort(entry.address, entry.port);
    case 'source_ranges':
      return formatCidr(entry.range);
    case 'names':
    case 'ports':
      return formatId(entry.id);
  }
}

function valueOf({ value }: Entry): string {
  if (value === undefined) return 'absent';
  if (typeof value !== 'object') return value === true ? 'present' : value;
  if (value instanceof Uint16Array) return `a page with checksum ${checksumOf(value)}`;
  if ('address' in value) return joinHostPort(value.address, value.port);
  if ('kind' in value) return `a ${value.kind} of ${formatId(value.id)}`;
  return JSON.stringify(value, (_, field: unknown) =>
    typeof field === 'bigint' ? formatId(field) : field,
  );
}

function checksumOf(page: Uint16Array): string {
  return createHash('sha256').update(page).digest('hex').slice(0, 8);
}
