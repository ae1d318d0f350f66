// The errors of API requests that callers tell apart.

/** The part of a `v1.Status` that matters here. Proxies answer with other things too. */
export interface Status {
  readonly code?: number;
  readonly message?: string;
  readonly details?: {
    readonly retryAfterSeconds?: number;
    readonly causes?: readonly { readonly reason?: string }[];
  };
}

const MAX_MESSAGE = 400;
const MAX_RETRY_AFTER_SECONDS = 30;

/** An HTTP error status, or an `ERROR` event in a watch. */
export class StatusError extends Error {
  readonly code: number;
  readonly retryAfterMs: number;
  /** The server has not reached the resource version that we asked for. */
  readonly versionTooLarge: boolean;

  constructor(code: number, status: Status, retryAfterHeader?: string) {
    const message = (status.message ?? '').trim().slice(0, MAX_MESSAGE);
    super(`the API server answered ${code}${message && `: ${message}`}`);
    const seconds = Number(retryAfterHeader ?? status.details?.retryAfterSeconds) || 0;
    this.code = code;
    this.retryAfterMs = 1000 * Math.min(seconds, MAX_RETRY_AFTER_SECONDS);
    this.versionTooLarge =
      status.details?.causes?.some(({ reason }) => reason === 'ResourceVersionTooLarge') ?? false;
  }
}

/** The answer is not what the protocol allows, so asking for it again would not help. */
export class DecodeError extends Error {}

/** No connection could be made, so the server did no work. */
export class ConnectError extends Error {}

/** The connection broke during a request. */
export class ConnectionLost extends Error {}

export function hasStatus(error: unknown, code: number): boolean {
  return error instanceof StatusError && error.code === code;
}

/** Whether a watch cannot resume from the resource version in use. */
export function needsRelist(error: unknown): boolean {
  return (
    error instanceof DecodeError ||
    (error instanceof StatusError && (error.code === 410 || error.versionTooLarge))
  );
}

export function parseJson(text: string): unknown {
  try {
    return JSON.parse(text);
  } catch (cause) {
    throw new DecodeError('the answer is not valid JSON', { cause });
  }
}
