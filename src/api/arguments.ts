import { Code, ConnectError } from '@connectrpc/connect';
import { type Address, parseAddress, type Protocol, PROTOCOL_NUMBERS } from '../net/address.ts';

export function invalid(message: string): ConnectError {
  return new ConnectError(message, Code.InvalidArgument);
}

export function addressArgument(text: string): Address {
  const address = parseAddress(text);
  if (address === undefined) throw invalid(`${JSON.stringify(text)} is not an IP address`);
  return address;
}

export function portArgument(port: number): number {
  if (port < 1 || port > 65535) throw invalid(`${port} is not a port`);
  return port;
}

export function protocolArgument(text: string): Protocol {
  const protocol = text.toUpperCase();
  if (Object.hasOwn(PROTOCOL_NUMBERS, protocol)) return protocol as Protocol;
  throw invalid(`${JSON.stringify(text)} is not TCP, UDP or SCTP`);
}

/** An empty namespace matches all. */
export function isInNamespace(key: string, namespace: string): boolean {
  return namespace === '' || key.startsWith(`${namespace}/`);
}
