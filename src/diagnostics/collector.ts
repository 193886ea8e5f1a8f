import { withTimeout } from '../engine/async.ts';
import { messageOf, SlipwayError } from '../engine/errors.ts';
import { redact } from '../engine/redact.ts';
import type { Member } from '../host/archive.ts';

/** Collects the parts of a report. A part that fails or hangs is recorded as missing, and does not block the others. */
export class Collector {
  /** The reason why each part is missing, by the name of the part. */
  readonly missing: Record<string, string> = {};
  private readonly parts = new Map<string, unknown>();

  constructor(
    private readonly signal: AbortSignal,
    private readonly deadlineMs: number,
  ) {}

  async attempt<T>(name: string, work: (signal: AbortSignal) => Promise<T>): Promise<T | undefined> {
    const signal = withTimeout(this.deadlineMs, this.signal);
    // Some work ignores its signal, such as a connection that never gets a response.
    const gaveUp = new Promise<never>((_, reject) => signal.addEventListener('abort', reject, { once: true }));
    gaveUp.catch(() => {});
    try {
      return await Promise.race([work(signal), gaveUp]);
    } catch (error) {
      this.signal.throwIfAborted();
      const evidence = error instanceof SlipwayError && error.evidence ? ` ${error.evidence}` : '';
      this.missing[name] = signal.aborted
        ? `No response within ${this.deadlineMs / 1000} s.`
        : messageOf(error) + evidence;
      return undefined;
    }
  }

  /** Text is stored as it is, and anything else as JSON. */
  async add<T>(name: string, work: (signal: AbortSignal) => Promise<T>): Promise<T | undefined> {
    const part = await this.attempt(name, work);
    if (part !== undefined) this.parts.set(name, part);
    return part;
  }

  /** Redaction happens last, when the secrets that all parts have found are known. */
  members(directory: string): Member[] {
    return [...this.parts]
      .sort(([a], [b]) => a.localeCompare(b))
      .map(([name, part]) => ({
        name: `${directory}/${name}`,
        text: redact(typeof part === 'string' ? part : `${JSON.stringify(part, redactTexts, 2)}\n`),
      }));
  }
}

/** Strings are redacted before JSON escapes them, because an escaped secret would no longer match. */
function redactTexts(_key: string, value: unknown): unknown {
  return typeof value === 'string' ? redact(value) : value;
}
