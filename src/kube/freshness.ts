import { Gauge } from 'prom-client';
import type { SourceContext } from './context.ts';
import type { Source } from './source.ts';

const CHECK_MS = 500;
/** Having no data yet is normal for this long after start-up. */
const START_UP_MS = 10_000;

/**
 * Exports the age of a source's data, and logs once when it goes stale and once when it
 * recovers. Returns a function that stops this.
 */
export function monitorFreshness(source: Source, context: SourceContext): () => void {
  const { clock, log, registry } = context;
  const startedAt = clock.now();
  const ageSeconds = (): number =>
    Math.round(source.status().ageMs ?? clock.now() - startedAt) / 1000;
  new Gauge({
    name: 'holdfast_data_age_seconds',
    help: 'Time since the agent last knew its data to be current, or since it started if it never has.',
    registers: [registry],
    collect() {
      this.set(ageSeconds());
    },
  });
  new Gauge({
    name: 'holdfast_data_stale',
    help: '1 while the data is older than its bound or not yet complete, else 0.',
    registers: [registry],
    collect() {
      this.set(Number(source.status().stale));
    },
  });

  let reportedStale = false;
  const check = (): void => {
    cancel = clock.after(CHECK_MS, check);
    const { stale, location, lastError } = source.status();
    if (stale === reportedStale || clock.now() - startedAt < START_UP_MS) return;
    reportedStale = stale;
    if (stale) {
      const details = { source: location, ageSeconds: ageSeconds(), cause: lastError };
      log.warn(details, 'Data is stale; traffic follows the last known state');
    } else log.info({ source: location }, 'Data is current again');
  };
  let cancel = clock.after(CHECK_MS, check);
  return () => cancel();
}
