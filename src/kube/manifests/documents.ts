// From the text of a manifest to its documents, and from a field back to its line.
import { CORE_SCHEMA, load, type LoadOptions, Type, YAMLException } from 'js-yaml';
import type { FieldPath } from '../trim/field.ts';

export interface Document {
  readonly text: string;
  /** The line of the file on which `text` begins, counted from 1. */
  readonly firstLine: number;
}

export interface Problem {
  readonly line: number;
  readonly message: string;
}

/** JSON's types and `<<` merges, so that an address or a date stays a string. */
const SCHEMA = CORE_SCHEMA.extend({
  implicit: [
    new Type('tag:yaml.org,2002:merge', { kind: 'scalar', resolve: (key) => key === '<<' }),
  ],
});

const YAML_BOUNDARY = /^(?=\ufeff?---(?:\s|$))/m;
const JSON_BOUNDARY = /^(?=\{)(?<=\}\s*)|^(?=\ufeff?---(?:\s|$))/m;
const LOOKS_LIKE_JSON = /^\s*\{/;

/** Splits at `---`, and between JSON objects that follow one another as `jq` prints them. */
export function* splitDocuments(text: string): Generator<Document> {
  let firstLine = 1;
  for (const part of text.split(LOOKS_LIKE_JSON.test(text) ? JSON_BOUNDARY : YAML_BOUNDARY)) {
    // A directive belongs to the next document, and none changes how a manifest is read.
    yield { text: part.replace(/^%YAML .*|^\ufeff/gm, ''), firstLine };
    for (let at = part.indexOf('\n'); at >= 0; at = part.indexOf('\n', at + 1)) firstLine++;
  }
}

export function parseDocument(
  document: Document,
  listener: LoadOptions['listener'],
): { value: unknown } | { problem: Problem } {
  if (LOOKS_LIKE_JSON.test(document.text)) {
    try {
      return { value: JSON.parse(document.text) };
    } catch {
      // The YAML parser is slower, but it reads more and knows the line of what it cannot read.
    }
  }
  try {
    return { value: load(document.text, { schema: SCHEMA, listener }) };
  } catch (error) {
    if (!(error instanceof YAMLException)) throw error;
    const line = (error.mark as { line: number } | undefined)?.line ?? 0;
    return { problem: { line: document.firstLine + line, message: error.reason } };
  }
}

/**
 * Parses a document again, noting positions. The function returned gives the line of a field,
 * or of the nearest field around it that exists.
 */
export function locateFields(document: Document): (path: FieldPath) => number {
  const keyLines = new Map<unknown, Map<unknown, number>>();
  const open: { line: number; result: unknown }[][] = [[]];
  const listener: LoadOptions['listener'] = (event, state) => {
    if (event === 'open') return void open.push([]);
    const result: unknown = state.result;
    const children = open.pop() ?? [];
    open.at(-1)?.push({ line: children[0]?.line ?? state.line, result });
    if (typeof result !== 'object' || keyLines.has(result)) return;
    const entries = Array.isArray(result)
      ? children.map(({ line }, index) => [index, line] as const)
      : children
          .filter((_, index) => index % 2 === 0)
          .map((key) => [key.result, key.line] as const);
    keyLines.set(result, new Map(entries));
  };
  const root = load(document.text, { schema: SCHEMA, json: true, listener });

  return (path) => {
    let value = root;
    let line = open[0]?.[0]?.line ?? 0;
    for (const step of path) {
      line = keyLines.get(value)?.get(step) ?? line;
      value = (value as Record<string | number, unknown> | undefined)?.[step];
    }
    return document.firstLine + line;
  };
}
