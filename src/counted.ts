/** `1 chain`, `2 chains`. */
export function counted(amount: number | bigint, noun: string, plural = `${noun}s`): string {
  return `${String(amount)} ${Number(amount) === 1 ? noun : plural}`;
}
