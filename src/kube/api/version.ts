const DECIMAL = /^\d+$/;

/** Whether resource version `a` comes before `b`. Undefined if they are not both numbers. */
export function isOlder(a: string, b: string): boolean | undefined {
  // Some storage backends count nanoseconds, which a double cannot hold.
  return DECIMAL.test(a) && DECIMAL.test(b) ? BigInt(a) < BigInt(b) : undefined;
}
