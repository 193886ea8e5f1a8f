/** Short enough that nothing is reused across a prompt, and that a poll still sees what changes. */
const FRESH_MS = 2_000;

/** Lets the parts of a run that only looks each ask for what they need, at the cost of one request. */
export class RecentAnswers {
  private readonly answers = new Map<string, { text: string; askedAt: number }>();

  constructor(private readonly firstChange: AbortSignal) {}

  async answer(question: string, ask: () => Promise<string>): Promise<string> {
    if (this.firstChange.aborted) return ask();
    const askedAt = performance.now();
    const known = this.answers.get(question);
    if (known && askedAt - known.askedAt < FRESH_MS) return known.text;
    const text = await ask();
    this.answers.set(question, { text, askedAt });
    return text;
  }
}
