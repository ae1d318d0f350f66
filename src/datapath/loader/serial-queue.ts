/** Runs jobs one at a time, in order. */
export class SerialQueue {
  #last: Promise<unknown> = Promise.resolve();
  readonly #waiting = new Map<string, Promise<void>>();

  run(job: () => Promise<void> | void): Promise<void> {
    const done = this.#last.then(job);
    this.#last = done.catch(() => undefined);
    return done;
  }

  /** Joins a job of the same name that has yet to start, so that a burst of calls runs it once. */
  coalesce(name: string, job: () => Promise<void>): Promise<void> {
    const done =
      this.#waiting.get(name) ??
      this.run(() => {
        this.#waiting.delete(name);
        return job();
      });
    this.#waiting.set(name, done);
    return done;
  }
}
