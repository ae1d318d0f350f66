// Schedules are shared, so what becomes of one is decided over all the ports that name it.
import { schedulesOf } from '../../model/proxied-port.ts';
import { type Schedule, tableOf } from '../../model/schedule.ts';
import { SCHEDULE_PAGE_SIZE } from '../maps/layout.gen.ts';
import { schedulesNamedBy } from './entries.ts';
import type { Mirror } from './mirror.ts';
import type { Changes } from './plan.ts';

/** A schedule that no changed port wants is `in use` while a port outside the changes names it. */
type Fate = Schedule | 'in use' | 'unused';

/** The schedules that the changes bear on. An id that is to go may itself be that of a schedule. */
export function scheduleChanges(mirror: Mirror, changes: Changes): Map<bigint, Fate> {
  const fates = new Map<bigint, Fate>();
  const letGo = (id: bigint): void => {
    if (fates.has(id)) return;
    fates.set(id, mirror.usersOf(id).every((user) => changes.has(user)) ? 'unused' : 'in use');
  };
  for (const [id, wanted] of changes) {
    schedulesNamedBy(mirror.port(id)?.record).forEach(letGo);
    if (wanted) for (const schedule of schedulesOf(wanted)) fates.set(schedule.id, schedule);
    else if (mirror.usersOf(id).length > 0) letGo(id);
  }
  return fates;
}

export function pageCountOf({ length }: Schedule): number {
  return Math.ceil(length / SCHEDULE_PAGE_SIZE);
}

export function pagesOf(schedule: Schedule): Uint16Array[] {
  const table = tableOf(schedule);
  return Array.from({ length: pageCountOf(schedule) }, (_, nth) => {
    const page = new Uint16Array(SCHEDULE_PAGE_SIZE);
    page.set(table.subarray(nth * SCHEDULE_PAGE_SIZE, (nth + 1) * SCHEDULE_PAGE_SIZE));
    return page;
  });
}
