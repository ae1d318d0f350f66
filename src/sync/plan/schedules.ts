// Schedules are shared, so what becomes of one is decided over all the ports that name it.
import { type PortId, schedulesOf } from '../../model/proxied-port.ts';
import { type Schedule, type ScheduleReference, tableOf } from '../../model/schedule.ts';
import { SCHEDULE_PAGE_SIZE } from '../../datapath/maps/layout.gen.ts';
import { sameContent, schedulesNamedBy } from './entries.ts';
import type { Held, MapCache } from '../map-cache.ts';
import type { Write } from './phases.ts';
import type { Changes } from './plan.ts';
import { cutSlots } from './sets.ts';

/** A schedule that no changed port wants is `in use` while a port outside the changes names it. */
type Fate = Schedule | 'in use' | 'unused';

/** The schedules that the changes bear on. An id that is to go may itself be that of a schedule. */
export function scheduleChanges(cache: MapCache, changes: Changes): Map<bigint, Fate> {
  const fates = new Map<bigint, Fate>();
  const letGo = (id: bigint): void => {
    if (fates.has(id)) return;
    fates.set(id, cache.usersOf(id).every((user) => changes.has(user)) ? 'unused' : 'in use');
  };
  for (const [id, wanted] of changes) {
    schedulesNamedBy(cache.port(id)?.record).forEach(letGo);
    if (wanted) for (const schedule of schedulesOf(wanted)) fates.set(schedule.id, schedule);
    else if (cache.usersOf(id).length > 0) letGo(id);
  }
  return fates;
}

/** The table refers to slots by index, so each backend has one slot that it must be in. */
export function planSchedule(
  id: PortId,
  held: Held,
  wanted: Schedule | undefined,
  write: Write,
): void {
  const slots = wanted?.slots ?? [];
  slots.forEach((value, index) => {
    if (sameContent(held.Cluster[index], value)) return;
    write('fill slots', { table: 'backends', id, scope: 'Cluster', index, value });
  });
  cutSlots(id, held, 'Cluster', slots.length, write);
  cutSlots(id, held, 'Local', 0, write);
  planPages(id, held, wanted ? pagesOf(wanted) : [], write);
}

export function planPages(
  id: PortId,
  held: Held,
  wanted: readonly Uint16Array[],
  write: Write,
): void {
  wanted.forEach((value, page) => {
    if (sameContent(held.pages?.get(page)?.value, value)) return;
    write('add pages', { table: 'schedules', id, page, value });
  });
  for (const entry of held.pages?.values() ?? []) {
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
