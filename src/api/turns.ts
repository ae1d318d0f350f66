import { setImmediate as nextTurn } from 'node:timers/promises';

let last: Promise<void> = Promise.resolve();

/** Resumes one caller in each turn of the event loop, so piled-up calls never delay a write for long. */
export function takeTurn(): Promise<void> {
  return (last = last.then(() => nextTurn()));
}
