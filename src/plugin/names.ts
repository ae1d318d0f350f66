// Services and clients, as they are typed on the command line.
import { wrongValue } from '../config/flags.ts';
import { HoldfastError } from '../errors.ts';
import { type Address, parseAddress } from '../net/address.ts';

const LABEL = '[a-z0-9][-a-z0-9]{0,62}';
const SUBDOMAIN = '[a-z0-9][-.a-z0-9]{0,252}';
const SERVICE = new RegExp(
  `^(?:(?:svc|services?)/)?(?:(?<before>${LABEL})/(?<name>${LABEL})|` +
    `(?<host>${LABEL})(?:\\.(?<after>${LABEL})(?:\\.svc(?:\\.${SUBDOMAIN})?)?)?)(?::(?<port>${LABEL}))?$`,
);
const NODE = new RegExp(`^(?:no|nodes?)/(${SUBDOMAIN})$`);
const POD = new RegExp(`^(?:(?:po|pods?)/)?(?:(${LABEL})/)?(${SUBDOMAIN})$`);

export interface ServiceName {
  readonly namespace: string;
  readonly name: string;
  /** A name or a number. */
  readonly port: string | undefined;
}

export type ClientName =
  | { readonly kind: 'pod'; readonly namespace: string; readonly name: string }
  | { readonly kind: 'node'; readonly name: string }
  | { readonly kind: 'address'; readonly address: Address };

export function parseServiceName(text: string, namespace: string): ServiceName {
  const { before, name, host, after, port } = SERVICE.exec(text)?.groups ?? {};
  const found = name ?? host;
  if (found !== undefined) return { namespace: before ?? after ?? namespace, name: found, port };
  const expected = 'NAME, NAMESPACE/NAME or NAME.NAMESPACE, and then perhaps :PORT';
  throw new HoldfastError('usage', wrongValue('SERVICE', text, expected));
}

export function parseClientName(text: string, namespace: string): ClientName {
  const address = parseAddress(text);
  if (address !== undefined) return { kind: 'address', address };
  const [, node] = NODE.exec(text) ?? [];
  if (node !== undefined) return { kind: 'node', name: node };
  const [, given = namespace, name] = POD.exec(text) ?? [];
  if (name !== undefined) return { kind: 'pod', namespace: given, name };
  const expected = 'POD, NAMESPACE/POD, node/NAME or an IP address';
  throw new HoldfastError('usage', wrongValue('CLIENT', text, expected));
}

export function keyOf({ metadata }: { metadata?: { namespace?: string; name?: string } }): string {
  return `${metadata?.namespace ?? ''}/${metadata?.name ?? ''}`;
}

/** `a`, `a and b`, `a, b, c and 2 more`. */
export function someOf(names: readonly string[]): string {
  const shown = names.length > 4 ? [...names.slice(0, 3), `${names.length - 3} more`] : names;
  return new Intl.ListFormat('en-GB').format(shown);
}
