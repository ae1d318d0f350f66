// The ways in which a request can fail, for those that are handled by name.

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

/** The server said no: with an HTTP status, or with an `ERROR` event in a watch. */
export class Refusal extends Error {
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
export class Garbled extends Error {}

export function isRefusal(error: unknown, code: number): boolean {
  return error instanceof Refusal && error.code === code;
}

/** Whether the resource version in use is no good for carrying on from. */
export function needsRelist(error: unknown): boolean {
  return (
    error instanceof Garbled ||
    (error instanceof Refusal && (error.code === 410 || error.versionTooLarge))
  );
}

export function parseJson(text: string): unknown {
  try {
    return JSON.parse(text);
  } catch (cause) {
    throw new Garbled('the answer is not valid JSON', { cause });
  }
}
