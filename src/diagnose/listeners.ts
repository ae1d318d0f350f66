import { endianness } from 'node:os';
import { readAddress } from '../net/address.ts';
import type { ProbeProtocol, SocketAddress } from './reports.ts';

/** TCP_LISTEN, and TCP_CLOSE, which is the state of a UDP socket that is not connected. */
const LISTENING = { TCP: '0A', UDP: '07' };
const ROW = /^ *\d+: ([\dA-F]{8}|[\dA-F]{32}):([\dA-F]{4}) \S+ (\w\w) /gm;

/** Reads a table such as /proc/net/tcp6, whose addresses are 32-bit words in the host's order. */
export function parseListeners(table: string, protocol: ProbeProtocol): SocketAddress[] {
  return [...table.matchAll(ROW)].flatMap(([, words = '', port = '', state]) => {
    if (state !== LISTENING[protocol]) return [];
    const bytes = Buffer.from(words, 'hex');
    if (endianness() === 'LE') bytes.swap32();
    const address = bytes.length === 4 ? bytes.join('.') : readAddress(bytes);
    return { address, port: parseInt(port, 16) };
  });
}
