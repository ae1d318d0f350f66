// Reads and writes a KubeProxyConfiguration.
import { dump } from 'js-yaml';
import { HoldfastError, messageOf } from '../errors.ts';
import { type GivenFlags, suggestion, wrongValue } from './flags.ts';
import {
  fieldInMode,
  IGNORED_FIELDS,
  type Setting,
  SETTING_ENTRIES,
  type SETTINGS,
  type Settings,
} from './kube-proxy-settings.ts';
import { duration } from './values.ts';
import { parseYaml } from './yaml.ts';

const HEADER = { apiVersion: 'kubeproxy.config.k8s.io/v1alpha1', kind: 'KubeProxyConfiguration' };

/** Every field that holds a setting in some mode. */
const FIELDS = new Map(
  SETTING_ENTRIES.flatMap(([, setting]) => [
    [setting.field, setting],
    [fieldInMode(setting, 'nftables'), setting],
  ]),
);
const KNOWN = [...Object.keys(HEADER), ...FIELDS.keys(), ...IGNORED_FIELDS];

export interface ConfigFile {
  /** Without the fields that are absent or hold a placeholder. */
  readonly settings: GivenFlags<typeof SETTINGS>;
  /** Fields that hold a value with no meaning here. */
  readonly ignored: readonly string[];
  readonly warnings: readonly string[];
  /** As written, by dotted path, for merging another file over this one. */
  readonly fields: ReadonlyMap<string, unknown>;
}

/** Fields that the file leaves out come from `base`. Feature gates are merged one by one. */
export function parseConfigFile(name: string, content: string, base?: ConfigFile): ConfigFile {
  try {
    const warnings: string[] = [];
    const fields = new Map(base?.fields);
    for (const [field, raw] of flatten(chooseDocument(content, warnings), '', warnings)) {
      const below = fields.get(field);
      fields.set(field, isMapping(below) && isMapping(raw) ? { ...below, ...raw } : raw);
    }
    const values = new Map([...fields].map(([field, raw]) => [field, parseField(field, raw)]));

    const used = SETTING_ENTRIES.flatMap(([flag, setting]) => {
      const field = fieldInMode(setting, fields.get('mode'));
      const value = values.get(field);
      return value === undefined ? [] : [{ flag, setting, field, value }];
    });
    const idle = used.filter(({ setting, value }) => setting.ignored && value !== setting.default);
    return {
      settings: Object.fromEntries(used.map(({ flag, value }) => [flag, value])),
      ignored: [
        ...idle.map(({ field }) => field),
        ...IGNORED_FIELDS.filter((field) => !isZero(fields.get(field))),
      ],
      warnings: [...(base?.warnings ?? []), ...warnings.map((warning) => `${name}: ${warning}`)],
      fields,
    };
  } catch (cause) {
    throw new HoldfastError('bad-input', `${name}: ${messageOf(cause)}`, { cause });
  }
}

export function formatConfigFile(settings: Settings): string {
  const document: Record<string, unknown> = { ...HEADER };
  for (const [flag, setting] of SETTING_ENTRIES) {
    const [first = '', second] = fieldInMode(setting, settings['proxy-mode']).split('.');
    const value = fileValue(setting, settings[flag]);
    document[first] = second ? { ...(document[first] as object), [second]: value } : value;
  }
  return dump(document, { sortKeys: true });
}

function fileValue({ type }: Setting, value: unknown): unknown {
  if (type.shape === 'list') return type.format(value).split(',').filter(Boolean);
  return type.shape === 'string' ? type.format(value) : value;
}

function chooseDocument(content: string, warnings: string[]): Record<string, unknown> {
  const objects = parseYaml(content, (warning) => warnings.push(warning)).filter(isMapping);
  const chosen = objects.find(({ kind }) => kind === HEADER.kind) ?? objects[0];
  if (!chosen) throw new Error(`holds no ${HEADER.kind}`);
  if (chosen.kind === 'ConfigMap') {
    throw new Error('is a ConfigMap: pass the file that its key config.conf is mounted as');
  }
  for (const [field, expected] of Object.entries(HEADER)) {
    if (chosen[field] !== expected)
      throw new Error(wrongValue(field, chosen[field] ?? '', expected));
  }
  return chosen;
}

function* flatten(
  mapping: Record<string, unknown>,
  prefix: string,
  warnings: string[],
): Generator<[string, unknown]> {
  for (const [key, value] of Object.entries(mapping)) {
    const field = prefix + key;
    if (KNOWN.includes(field) && !key.includes('.')) {
      yield [field, value];
    } else if (!KNOWN.some((known) => known.startsWith(`${field}.`))) {
      warnings.push(
        `unknown field ${field}${suggestion(
          field,
          KNOWN.filter((known) => known !== field),
        )}`,
      );
    } else if (isMapping(value)) {
      yield* flatten(value, `${field}.`, warnings);
    } else if (value !== null) {
      throw new Error(wrongValue(field, value, 'a section with fields of its own'));
    }
  }
}

/** Undefined means "use the default". */
function parseField(field: string, raw: unknown): unknown {
  const setting = FIELDS.get(field);
  if (!setting || raw === null) return undefined;

  const { type } = setting;
  const text = asFlagText(raw, type.shape);
  if (text !== undefined && isPlaceholder(text, setting)) return undefined;
  const value = text === undefined ? undefined : type.parse(text);
  if (value !== undefined) return value;
  const quoted = typeof raw === 'string' && ['number', 'boolean'].includes(type.shape);
  throw new Error(
    wrongValue(field, raw, quoted ? `${type.expected}, without quotes` : type.expected),
  );
}

function asFlagText(raw: unknown, shape: Setting['type']['shape']): string | undefined {
  if (shape === 'list') {
    return Array.isArray(raw) && raw.every((item) => typeof item === 'string')
      ? raw.join(',')
      : undefined;
  }
  if (shape === 'map') {
    const pairs = isMapping(raw) ? Object.entries(raw) : undefined;
    return pairs?.map(([key, value]) => `${key}=${JSON.stringify(value)}`).join(',');
  }
  return typeof raw === shape ? String(raw) : undefined;
}

/** kubeadm writes Go's zero value into every field that is to have its default. */
function isPlaceholder(text: string, { type, keepsZero }: Setting): boolean {
  if (keepsZero) return false;
  if (type.placeholder === duration.placeholder) return duration.parse(text) === 0;
  return text === '' || (type.shape === 'number' && text === '0');
}

function isZero(raw: unknown): boolean {
  if (typeof raw === 'object' && raw !== null) return Object.values(raw).every(isZero);
  return !raw || raw === '0';
}

function isMapping(value: unknown): value is Record<string, unknown> {
  return (
    typeof value === 'object' && value !== null && Object.getPrototypeOf(value) === Object.prototype
  );
}
