import type { Address } from '../../../src/net/address.ts';

export type Transport = 'TCP' | 'UDP';
export const TRANSPORTS: readonly Transport[] = ['TCP', 'UDP'];

export interface Target {
  readonly protocol: Transport;
  readonly address: Address;
  readonly port: number;
}

export const tcp = (address: Address, port: number): Target => ({ protocol: 'TCP', address, port });
export const udp = (address: Address, port: number): Target => ({ protocol: 'UDP', address, port });

/**
 * What became of a request.
 * - `answered`: the reply came from the address asked, with the payload intact.
 * - `refused`: ICMP port unreachable, or a reset in answer to the SYN.
 * - `dropped`: silence until the time was up, or the local kernel forbade the packet.
 * - `unreachable`: no route. The lab's router says this of Service addresses left untranslated.
 * - `too-big`: ICMP said that the datagram does not fit the path. The next one will be split.
 * - `reset`: an open connection was reset or closed.
 * - `garbled`: the reply was damaged, or came from another address.
 */
export type Verdict =
  'answered' | 'refused' | 'dropped' | 'unreachable' | 'too-big' | 'reset' | 'garbled';

export interface Outcome {
  readonly verdict: Verdict;
  /** The server's name. */
  readonly backend?: string;
  /** The client's address and port as the server saw them. */
  readonly source?: Address;
  readonly sourcePort?: number;
  /** An errno name, or what was wrong with the reply. */
  readonly error?: string;
}

export interface RequestOptions {
  /** The request's size. The server sends it all back. */
  readonly bytes?: number;
  /** How long silence must last to count as a drop. Ten seconds by default. */
  readonly timeoutMs?: number;
}

export interface SocketOptions {
  readonly localAddress?: Address;
  readonly localPort?: number;
  /** Use `sendto` on a UDP socket that is not connected. Such a socket hears of no ICMP error. */
  readonly unconnected?: boolean;
}

export type ProbeOptions = SocketOptions & RequestOptions;

export interface ServerOptions {
  readonly name: string;
  readonly addresses: readonly Address[];
  readonly port: number;
  readonly protocols: readonly Transport[];
}

export interface LoadOptions extends ProbeOptions {
  /** Keep one socket for each target rather than open one for each request. */
  readonly hold?: boolean;
  /** The pause between one target's requests. */
  readonly intervalMs?: number;
  /** The load stops by itself after this long. */
  readonly limitMs?: number;
}

export interface LoadReport {
  readonly sent: number;
  readonly failed: number;
  /** The first few failures. */
  readonly failures: readonly (Outcome & { target: Target; at: string })[];
  /** Answers by backend. */
  readonly backends: Readonly<Record<string, number>>;
}

export interface HttpResponse {
  readonly status: number;
  readonly headers: NodeJS.Dict<string | string[]>;
  readonly body: string;
}
