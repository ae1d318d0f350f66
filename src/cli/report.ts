// How the commands that ask the agent lay out its answers.
import { type DescMessage, type JsonValue, type MessageShape, toJson } from '@bufbuild/protobuf';
import type {
  Endpoint,
  Frontend,
  Service,
  Standing,
  Warning,
} from '../api/gen/holdfast/v1/status_pb.ts';
import { WILDCARD } from '../model/frontends.ts';
import { joinHostPort } from '../net/address.ts';
import { alignRows, type Cell, print, type Style } from './output.ts';

export interface Section {
  readonly headings?: readonly string[];
  readonly rows: readonly (readonly Cell[])[];
}

/** Each is aligned on its own. One with no rows is left out. */
export function printSections(sections: readonly Section[]): Promise<void> {
  const blocks = sections
    .filter(({ rows }) => rows.length > 0)
    .map(({ headings, rows }) =>
      alignRows(headings ? [headings.map((text) => ({ text, style: 'bold' })), ...rows] : rows),
    );
  return print(blocks.join('\n\n'));
}

/** The protobuf JSON mapping, with empty fields written out so that scripts need no defaults. */
export function jsonOf<Schema extends DescMessage>(
  schema: Schema,
  message: MessageShape<Schema>,
): JsonValue {
  return toJson(schema, message, { alwaysEmitImplicit: true });
}

export function labelled(label: string, texts: readonly string[], style: Style): Cell[][] {
  return texts.map((text) => [label, { text, style }]);
}

export function warningRows(warnings: readonly Warning[]): Cell[][] {
  return labelled(
    'Warning',
    warnings.map(({ kind, message }) => `${kind}: ${message}`),
    'yellow',
  );
}

export function formatFrontend({ address, port }: Frontend): string {
  return Object.values(WILDCARD).includes(address) ? `*:${port}` : joinHostPort(address, port);
}

export function standingCell(standing: Standing | undefined): Cell {
  if (!standing) return undefined;
  const { included, reason, skippedFor } = standing;
  if (skippedFor) return { text: `skipped for ${skippedFor}: not answering`, style: 'yellow' };
  return included
    ? { text: `in: ${reason}`, style: 'green' }
    : { text: `out: ${reason}`, style: 'dim' };
}

export function balancingRow(service: Pick<Service, 'algorithm' | 'skipDeadBackends'>): Cell[] {
  const { algorithm, skipDeadBackends } = service;
  return ['Balancing', skipDeadBackends ? `${algorithm}, skipping dead backends` : algorithm];
}

const FIGURES = [
  { heading: 'POD', field: 'pod', usual: '' },
  { heading: 'WEIGHT', field: 'weight', usual: 1 },
  { heading: 'OPEN', field: 'connections', usual: undefined },
  { heading: 'MOVED AWAY', field: 'moves', usual: 0n },
] as const;

/** Adds to a table of endpoints the columns in which any of them stands out. */
export function withFigures(
  { headings = [], rows }: Section,
  endpoints: readonly Pick<Endpoint, (typeof FIGURES)[number]['field']>[],
): Section {
  const shown = FIGURES.filter(({ field, usual }) => endpoints.some((one) => one[field] !== usual));
  return {
    headings: [...headings, ...shown.map(({ heading }) => heading)],
    rows: rows.map((row, n) => [
      ...row,
      ...shown.map(({ field }) => String(endpoints[n]?.[field])),
    ]),
  };
}
