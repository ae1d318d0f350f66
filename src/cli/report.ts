// How the commands that ask the agent lay out its answers.
import { type DescMessage, type JsonValue, type MessageShape, toJson } from '@bufbuild/protobuf';
import type { Frontend, Standing, Warning } from '../api/gen/holdfast/v1/status_pb.ts';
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
  const { included, reason } = standing;
  return included
    ? { text: `in: ${reason}`, style: 'green' }
    : { text: `out: ${reason}`, style: 'dim' };
}
