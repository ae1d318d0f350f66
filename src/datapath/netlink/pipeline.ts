import { closeSync } from 'node:fs';
import { getSystemErrorMap } from 'node:util';
import { addon } from '../bpf/addon.ts';
import { s32, u32 } from '../maps/codec.ts';
import { messagesIn } from './message.ts';

const NLMSG_ERROR = 2;
const HEADER_BYTES = 16;
const SEQUENCE_OFFSET = 8;
/** The answers to so many requests fit in the socket's buffer. */
const REQUESTS_AT_ONCE = 512;

/** Empty for a request that succeeded in silence. */
export interface Outcome {
  readonly payload?: Buffer;
  /** The name of an errno. */
  readonly error?: string;
}

/** A netlink socket for many independent requests, each with at most one message as its answer. */
export class Pipeline {
  readonly #fd: number;

  constructor(protocol: number) {
    this.#fd = addon.netlinkOpen(protocol).fd;
  }

  /** The kernel handles the requests in order, and goes on after one that fails. */
  send(requests: readonly Buffer[]): Outcome[] {
    const outcomes = requests.map((): Outcome => ({}));
    requests.forEach((request, index) => u32.write(index, request, SEQUENCE_OFFSET));
    for (let start = 0; start < requests.length; start += REQUESTS_AT_ONCE) {
      const some = Buffer.concat(requests.slice(start, start + REQUESTS_AT_ONCE));
      const answers = addon.netlinkExchange(this.#fd, some);
      for (const { type, payload } of messagesIn(answers)) {
        const header = payload.byteOffset - answers.byteOffset - HEADER_BYTES;
        outcomes[u32.read(answers, header + SEQUENCE_OFFSET)] =
          type === NLMSG_ERROR ? outcomeOf(s32.read(payload, 0)) : { payload };
      }
    }
    return outcomes;
  }

  close(): void {
    closeSync(this.#fd);
  }
}

// Node builds this map anew at each call.
const ERRORS = getSystemErrorMap();

function outcomeOf(status: number): Outcome {
  return status < 0 ? { error: ERRORS.get(status)?.[0] ?? `error ${-status}` } : {};
}
