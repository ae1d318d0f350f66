import { connect, isIP, type Socket } from 'node:net';
import { checkServerIdentity, connect as connectTls } from 'node:tls';
import { messageOf } from '../../errors.ts';
import type { Clock } from '../clock.ts';
import type { TlsSettings } from './kubeconfig.ts';
import { hostOf, type Route } from './routes.ts';

/** Outlasts a resolver that has to give up on its first name server. */
const LOOKUP_MS = 15_000;
/** Allows for one lost SYN. Waiting longer would only delay noticing a server's return. */
const CONNECT_MS = 2500;
const HANDSHAKE_MS = 5000;
/** When a name has several addresses, how long each has before the next is tried. */
const PER_ADDRESS_MS = 500;

/** Opens a connection, resolving the name afresh. Offers `protocols` if it is a TLS connection. */
export function dial(
  { server, host, port }: Route,
  tls: TlsSettings,
  protocols: string[],
  clock: Clock,
  signal: AbortSignal,
): Promise<Socket> {
  return new Promise((resolve, reject) => {
    signal.throwIfAborted();
    const secure = server.protocol === 'https:';
    const name = tls.servername ?? hostOf(server);
    const target = { host, port, autoSelectFamilyAttemptTimeout: PER_ADDRESS_MS };
    const socket = secure
      ? connectTls({
          ...target,
          ...tls,
          servername: isIP(name) ? undefined : name,
          checkServerIdentity: (_, certificate) => checkServerIdentity(name, certificate),
          ALPNProtocols: protocols,
        })
      : connect(target);

    let cancelTimer: (() => void) | undefined;
    const allow = (ms: number, step: string): void => {
      cancelTimer?.();
      cancelTimer = clock.after(ms, () => socket.destroy(new Error(`${step} timed out`)));
    };
    const abort = (): void => void socket.destroy(new Error('stopped'));
    const finish = (): void => {
      cancelTimer?.();
      signal.removeEventListener('abort', abort);
    };
    signal.addEventListener('abort', abort);
    if (isIP(host)) allow(CONNECT_MS, 'connecting');
    else allow(LOOKUP_MS, 'resolving the name');
    socket.once('lookup', () => socket.destroyed || allow(CONNECT_MS, 'connecting'));
    socket.once('connect', () => allow(HANDSHAKE_MS, 'the TLS handshake'));
    socket.once(secure ? 'secureConnect' : 'connect', () => {
      finish();
      resolve(socket.setNoDelay());
    });
    socket.on('error', (cause: Error) => {
      finish();
      const reasons: unknown[] = cause instanceof AggregateError ? cause.errors : [cause];
      reject(new Error(reasons.map(messageOf).join(', ').trim(), { cause }));
    });
  });
}
