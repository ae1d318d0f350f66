// Schedules are shared, so what becomes of one is decided over all the ports that name it.
import { type PortId, schedulesOf } from '../../model/proxied-port.ts';
import { type Schedule, type ScheduleReference, tableOf } from '../../model/schedule.ts';
import { SCHEDULE_PAGE_SIZE } from '../../datapath/maps/layout.gen.ts';
import { sameContent, schedulesNamedBy } from './entries.ts';
import type { CachedPort, MapCache } from '../map-cache.ts';
import type { Changes, Write } from './phases.ts';
import { cutSlots } from './sets.ts';

/** A schedule that no changed port wants is `in use` while a port outside the changes names it. */
type ScheduleChange = Schedule | 'in use' | 'unused';

/** The schedules that the changes bear on. An id that is to go may itself be that of a schedule. */
export function scheduleChanges(cache: MapCache, changes: Changes): Map<bigint, ScheduleChange> {
  const schedules = new Map<bigint, ScheduleChange>();
  const release = (id: bigint): void => {
    if (schedules.has(id)) return;
    schedules.set(id, cache.usersOf(id).every((user) => changes.has(user)) ? 'unused' : 'in use');
  };
  for (const [id, wanted] of changes) {
    schedulesNamedBy(cache.port(id)?.record).forEach(release);
    if (wanted) for (const schedule of schedulesOf(wanted)) schedules.set(schedule.id, schedule);
    else if (cache.usersOf(id).length > 0) release(id);
  }
  return schedules;
}

/** The table refers to slots by index, so each backend has one slot that it must be in. */
export function planSchedule(
  id: PortId,
  cached: CachedPort,
  wanted: Schedule | undefined,
  write: Write,
): void {
  const slots = wanted?.slots ?? [];
  slots.forEach((value, index) => {
    if (sameContent(cached.Cluster[index], value)) return;
    write('fill slots', { table: 'backends', id, scope: 'Cluster', index, value });
  });
  cutSlots(id, cached, 'Cluster', slots.length, write);
  cutSlots(id, cached, 'Local', 0, write);
  planPages(id, cached, wanted ? pagesOf(wanted) : [], write);
}

export function planPages(
  id: PortId,
  cached: CachedPort,
  wanted: readonly Uint16Array[],
  write: Write,
): void {
  wanted.forEach((value, page) => {
    if (sameContent(cached.pages?.get(page)?.value, value)) return;
    write('add pages', { table: 'schedules', id, page, value });
  });
  for (const entry of cached.pages?.values() ?? []) {
    if (entry.page >= wanted.length) write('remove pages', { ...entry, value: undefined });
  }
}

export function referenceTo(schedule: Schedule | undefined): ScheduleReference | undefined {
  return schedule && { id: schedule.id, length: schedule.length, targetPort: schedule.targetPort };
}

export function pageCountOf({ length }: Schedule): number {
  return Math.ceil(length / SCHEDULE_PAGE_SIZE);
}

function pagesOf(schedule: Schedule): Uint16Array[] {
  const table = tableOf(schedule);
  return Array.from({ length: pageCountOf(schedule) }, (_, nth) => {
    const page = new Uint16Array(SCHEDULE_PAGE_SIZE);
    page.set(table.subarray(nth * SCHEDULE_PAGE_SIZE, (nth + 1) * SCHEDULE_PAGE_SIZE));
    return page;
  });
}
