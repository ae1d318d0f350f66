/**
 * Like `Promise.all`, but of several failures it reports the first in the list and not the first to
 * arrive, so that the same mistake always gets the same message.
 */
export async function allInOrder<Work extends readonly Promise<unknown>[] | []>(
  work: Work,
): Promise<{ -readonly [Index in keyof Work]: Awaited<Work[Index]> }> {
  for (const one of work) one.catch(() => undefined);
  for (const one of work) await one;
  return Promise.all(work);
}
