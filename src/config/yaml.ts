import { CORE_SCHEMA, loadAll, Type, YAMLException } from 'js-yaml';
import { limitAliases } from './yaml-aliases.ts';

/** Kubernetes reads YAML 1.1, in which `yes` is true and `010` is eight. */
const SCHEMA = CORE_SCHEMA.extend({
  implicit: [
    scalar('merge', /^<<$/, String),
    scalar('bool', /^(y|yes|on|true|n|no|off|false)$/i, (word) => /^(y|on|t)/i.test(word)),
    scalar('int', /^[-+]?(0[xob][\da-f]+|\d+)$/i, (number) => {
      const magnitude = Number(number.replace(/^[-+]/, '').replace(/^0(?=[0-7]+$)/, '0o'));
      return number.startsWith('-') ? 0 - magnitude : magnitude;
    }),
  ],
});

/** The documents in a YAML or JSON text. A repeated key is only a warning. */
export function parseYaml(text: string, warn: (warning: string) => void): unknown[] {
  try {
    return load(text, { json: false });
  } catch (error) {
    const documents = load(text, { json: true });
    warn(`${(error as Error).message}; the last one counts`);
    return documents;
  }
}

function load(text: string, { json }: { json: boolean }): unknown[] {
  try {
    return loadAll(text, null, { schema: SCHEMA, json, listener: limitAliases() });
  } catch (cause) {
    if (!(cause instanceof YAMLException)) throw cause;
    throw new Error(`line ${cause.mark.line + 1}: ${cause.reason}`, { cause });
  }
}

function scalar(tag: string, pattern: RegExp, construct: (text: string) => unknown): Type {
  const resolve = (text: string | null): boolean => pattern.test(text ?? '');
  return new Type(`tag:yaml.org,2002:${tag}`, { kind: 'scalar', resolve, construct });
}
