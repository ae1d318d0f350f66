/** What kind of thing went wrong. The command line turns each into an exit status. */
export type ErrorCode =
  /** A wrong flag, argument or setting. */
  | 'usage'
  /** A file or API object that cannot be read. */
  | 'bad-input'
  /** The machine lacks something: a privilege, a mount, a kernel feature. */
  | 'environment'
  /** The kernel refused a program or a map operation. */
  | 'kernel'
  /** Someone else holds what we need, or stored it in a format we do not know. */
  | 'conflict'
  /** The agent, the pins or the API server is not there to ask. */
  | 'unavailable'
  | 'not-found';

/** An error whose message is written for an operator: the cause, then what to do. */
export class HoldfastError extends Error {
  override readonly name = 'HoldfastError';
  readonly code: ErrorCode;

  constructor(code: ErrorCode, message: string, options?: ErrorOptions) {
    super(message, options);
    this.code = code;
  }
}

export function messageOf(error: unknown): string {
  return error instanceof Error ? error.message : String(error);
}

/** Whether a system call failed with one of these errno names, such as `ENOENT`. */
export function hasErrno(error: unknown, ...names: string[]): boolean {
  return error instanceof Error && 'code' in error && names.includes(String(error.code));
}
