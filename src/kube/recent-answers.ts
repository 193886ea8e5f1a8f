/** Short enough that nothing is reused across a prompt, and that a poll still sees what changes. */
const FRESH_MS = 2_000;

/** Lets each part of a run that only reads ask for what it needs, at the cost of one request. */
export class RecentAnswers {
  private readonly answers = new Map<string, { text: Promise<string>; askedAt: number }>();

  /** `isAnswer` tells an error that answers the question, such as "not found", from a failure to get an answer. */
  constructor(
    private readonly firstChange: AbortSignal,
    private readonly isAnswer: (error: unknown) => boolean,
  ) {}

  answer(question: string, ask: () => Promise<string>, signal?: AbortSignal): Promise<string> {
    if (this.firstChange.aborted) return ask();
    const askedAt = performance.now();
    const known = this.answers.get(question);
    if (known && askedAt - known.askedAt < FRESH_MS) {
      // The first request may have been ended by a deadline that is not this caller's.
      const own = known.text.catch((error) => (this.isAnswer(error) ? Promise.reject(error) : ask()));
      return signal ? untilAborted(own, signal) : own;
    }
    const entry = { text: ask(), askedAt };
    this.answers.set(question, entry);
    entry.text.catch((error) => {
      if (!this.isAnswer(error) && this.answers.get(question) === entry) this.answers.delete(question);
    });
    return entry.text;
  }
}

function untilAborted<T>(wait: Promise<T>, signal: AbortSignal): Promise<T> {
  return new Promise((resolve, reject) => {
    const stop = (): void => reject(signal.reason);
    if (signal.aborted) stop();
    signal.addEventListener('abort', stop, { once: true });
    wait.then(resolve, reject).finally(() => signal.removeEventListener('abort', stop));
  });
}
