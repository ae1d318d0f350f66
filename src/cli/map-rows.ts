// How `map dump` and `map lookup` show entries.
import { MAPS } from '../datapath/maps/layout.gen.ts';
import { type DumpRow, fieldNamesOf } from '../datapath/observe/dump.ts';
import type { Argument } from './command.ts';
import type { Columns } from './output.ts';
import { formatServicePort } from './traffic.ts';

export const MAP_NAME: Argument = { name: 'NAME', choices: Object.keys(MAPS) };

/** A key or a value that is not a struct counts as one field, named `whole`. */
export function fieldsOf(part: unknown, whole: string): Record<string, unknown> {
  return typeof part === 'object' ? { ...part } : { [whole]: part };
}

/** `clusterCount` becomes `cluster-count`. */
export function dashed(name: string): string {
  return name.replace(/[A-Z]/g, (capital) => `-${capital.toLowerCase()}`);
}

/** One column for each field of the key and the value. */
export function columnsOf(name: string): Columns<DumpRow> {
  const columns: Record<string, Columns<DumpRow>[string]> = {};
  for (const part of ['key', 'value'] as const) {
    for (const field of fieldNamesOf(name, part) ?? [part]) {
      const heading = dashed(field).toUpperCase();
      const unique = heading in columns ? `VALUE-${heading}` : heading;
      columns[unique] = (row) => formatField(fieldsOf(row[part], part)[field]);
    }
  }
  if (name !== 'names' && ('ID' in columns || 'CONNECTION' in columns)) {
    columns.SERVICE = ({ service, port, damaged }) =>
      damaged
        ? { text: `${service ?? ''} (damaged)`, style: 'red' }
        : formatServicePort(service, port);
  }
  return columns;
}

/** A struct within a struct is shown in braces, without the members that are zero. */
function formatField(field: unknown): string {
  if (Array.isArray(field)) return field.map(formatField).filter(Boolean).join(',');
  if (typeof field !== 'object') return (field as number | string | undefined)?.toString() ?? '';
  const members = Object.entries(field ?? {})
    .map(([name, value]) => [dashed(name), formatField(value)] as const)
    .filter(([, text]) => !/^(0*|::)$/.test(text));
  return members.length > 0 ? `{${members.map((pair) => pair.join('=')).join(' ')}}` : '';
}
