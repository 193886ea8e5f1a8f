/** This is short enough that no response is reused after a prompt, and that polling still sees changes. */
const FRESH_MS = 2_000;

/** Caches responses, so that several read-only parts of a run can share one request. */
export class RecentAnswers {
  private readonly answers = new Map<string, { text: Promise<string>; askedAt: number }>();

  /** `isAnswer` distinguishes an error that is a valid result, such as "not found", from a failed request. */
  constructor(
    private readonly firstChange: AbortSignal,
    private readonly isAnswer: (error: unknown) => boolean = () => false,
  ) {}

  answer(question: string, ask: () => Promise<string>, signal?: AbortSignal): Promise<string> {
    if (this.firstChange.aborted) return ask();
    const askedAt = performance.now();
    const known = this.answers.get(question);
    if (known && askedAt - known.askedAt < FRESH_MS) {
      // The first request may have been aborted by another caller's timeout.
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
