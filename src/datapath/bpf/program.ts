import { addon, type ProgramInfo, type RunResult } from './addon.ts';
import { Handle } from './handle.ts';

/** The shortest frame that a program can be run on. */
export const ETHERNET_HEADER = Buffer.alloc(14);

export interface RunOptions {
  /** A `struct __sk_buff` or `struct xdp_md`. */
  readonly context?: Buffer;
  readonly repeat?: number;
}

export class Program extends Handle {
  readonly info: ProgramInfo = addon.programInfo(this.fd);

  static open(path: string): Program {
    return new Program(addon.openPin(path));
  }

  /** BPF_PROG_TEST_RUN, on the calling thread. */
  run(frame: Buffer, { context, repeat = 1 }: RunOptions = {}): RunResult {
    return addon.programRun(this.fd, frame, context, repeat);
  }

  runInBackground(frame: Buffer, { context, repeat = 1 }: RunOptions = {}): Promise<RunResult> {
    return addon.programRunInBackground(this.fd, frame, context, repeat);
  }
}
