import { printable } from '../printable.ts';

const CLEAR_LINE = '\r\x1b[K';

/** Says on one line of a terminal what is going on, until the next call. No text clears it. */
export function showProgress(text = ''): void {
  if (!process.stderr.isTTY || process.env.TERM === 'dumb') return;
  // A line that wraps could not be cleared.
  const width = process.stderr.columns || Infinity;
  process.stderr.write(CLEAR_LINE + printable(text).slice(0, width - 1));
}

/** Like `Promise.all` over `items`, with at most `limit` under way, and a count of those done. */
export async function inParallel<Item, Result>(
  label: string,
  items: readonly Item[],
  limit: number,
  work: (item: Item) => Promise<Result>,
): Promise<Result[]> {
  const results: Result[] = [];
  const queue = items.entries();
  let done = 0;
  const worker = async (): Promise<void> => {
    for (const [index, item] of queue) {
      showProgress(`${label}: ${done} of ${items.length}`);
      results[index] = await work(item);
      showProgress(`${label}: ${++done} of ${items.length}`);
    }
  };
  await Promise.all(Array.from({ length: limit }, worker)).finally(showProgress);
  return results;
}
