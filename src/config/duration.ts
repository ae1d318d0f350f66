// Go's notation for durations, such as `1h0m0s` or `1.5s`, in milliseconds.

const UNIT_MS: Readonly<Record<string, number>> = {
  ns: 1e-6,
  us: 1e-3,
  µs: 1e-3, // the micro sign
  μs: 1e-3, // the Greek letter
  ms: 1,
  s: 1000,
  m: 60_000,
  h: 3_600_000,
};
const TERM = /(\d+(?:\.\d*)?|\.\d+)(ns|[uµμ]s|ms|s|m|h)/guy;
const LONGEST_MS = 2 ** 63 / 1e6;

export function parseDuration(text: string): number | undefined {
  const body = text.replace(/^[-+]/, '');
  if (body === '0') return 0;

  let total = 0;
  let consumed = 0;
  for (const [term, amount, unit = ''] of body.matchAll(TERM)) {
    total += Number(amount) * (UNIT_MS[unit] ?? NaN);
    consumed += term.length;
  }
  if (consumed === 0 || consumed < body.length || total >= LONGEST_MS) return undefined;
  return text.startsWith('-') ? 0 - total : total;
}

export function formatDuration(ms: number): string {
  if (ms > 0 && ms < 1000) return `${Number(ms.toFixed(6))}ms`;
  const hours = Math.floor(ms / 3_600_000);
  const minutes = Math.floor(ms / 60_000) % 60;
  const seconds = `${Number(((ms % 60_000) / 1000).toFixed(9))}s`;
  if (hours > 0) return `${hours}h${minutes}m${seconds}`;
  return minutes > 0 ? `${minutes}m${seconds}` : seconds;
}
