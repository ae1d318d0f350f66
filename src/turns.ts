// Long work is done in short turns, so that it never holds up the event loop.
import { setImmediate } from 'node:timers/promises';

const TURN_MS = 4;

let turnBegan = 0;

export function isTurnOver(): boolean {
  return performance.now() - turnBegan > TURN_MS;
}

export async function nextTurn(): Promise<void> {
  await setImmediate();
  turnBegan = performance.now();
}

export async function inTurns<T>(items: Iterable<T>, visit: (item: T) => unknown): Promise<void> {
  for (const item of items) {
    visit(item);
    if (isTurnOver()) await nextTurn();
  }
}

export async function someInTurns<T>(
  items: Iterable<T>,
  test: (item: T) => unknown,
): Promise<boolean> {
  for (const item of items) {
    if (test(item)) return true;
    if (isTurnOver()) await nextTurn();
  }
  return false;
}
