import { type Logger, pino } from 'pino';
import type { AgentConfig } from './config/agent-config.ts';
import { messageOf } from './errors.ts';
import { printable } from './printable.ts';

export type { Logger };
type LogSettings = AgentConfig['logging'];

let format: LogSettings['format'] = 'text';

/** The process's log, on standard error: `log.warn({ service, err }, 'A fixed message')`. */
export const log: Logger = pino(
  {
    base: null,
    timestamp: pino.stdTimeFunctions.isoTime,
    formatters: { level: (level) => ({ level }) },
    serializers: { err: messageOf },
  },
  { write: (record) => process.stderr.write(`${formatRecord(record, format)}\n`) },
);

/** Verbosity follows Kubernetes: up to 2 is for production, 3 and 4 debug, 5 and up trace. */
export function configureLog(settings: LogSettings): void {
  format = settings.format;
  log.level = settings.verbosity >= 5 ? 'trace' : settings.verbosity >= 3 ? 'debug' : 'info';
}

/** Turns one of pino's JSON records into exactly one line. */
export function formatRecord(record: string, as: LogSettings['format']): string {
  if (as === 'json') return printable(record.trimEnd());

  const { time, level, msg = '', ...fields } = JSON.parse(record) as Record<string, unknown>;
  const pairs = Object.entries(fields).map(([key, value]) => `${key}=${formatValue(value)}`);
  return printable([time, String(level).toUpperCase().padEnd(5), msg, ...pairs].join(' '));
}

function formatValue(value: unknown): string {
  return typeof value === 'string' && /^[^\s"=\\]+$/.test(value) ? value : JSON.stringify(value);
}
