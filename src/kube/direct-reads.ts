// Reads through Bun's own HTTP client. Loading undici would take a quarter of the time of a rerun.
import { messageOf } from '../engine/errors.ts';
import { log } from '../engine/log.ts';

/** After this time the request is repeated with undici, which distinguishes a slow server from an unreachable one. */
const FIRST_ANSWER_MS = 1_000;
const ANSWER_MS = 10_000;

export interface TextResponse {
  status: number;
  text: string;
}

export interface ReadOptions {
  method: string;
  headers: Record<string, string | string[]>;
  body?: string;
  signal?: AbortSignal;
}

/** For a server that is reached without a proxy, and whose certificate is verified for its own address. */
export class DirectReads {
  private readonly session: Bun.FetchSession;
  private hasAnswered = false;
  private hasFailed = false;

  constructor(tls: { ca?: string; cert?: string; key?: string }) {
    this.session = new Bun.FetchSession({ proxy: false, tls: { ...tls, rejectUnauthorized: true } });
  }

  [Symbol.dispose](): void {
    this.session.close();
  }

  /**
   * Returns undefined if the request must use undici, which handles every case and explains every failure.
   * The request may already have been sent by then, so it must be one that changes nothing.
   */
  async read(url: URL, { method, headers, body, signal }: ReadOptions): Promise<TextResponse | undefined> {
    // fetch joins a repeated header into one, which the API server would treat as a single group.
    const isPlain = Object.values(headers).every((value) => [value].flat().length === 1 && /^[ -~]*$/.test(`${value}`));
    if (this.hasFailed || !isPlain) return undefined;
    const late = new AbortController();
    const timer = setTimeout(() => late.abort(), this.hasAnswered ? ANSWER_MS : FIRST_ANSWER_MS);
    try {
      const response = await this.session.fetch(`${url.origin}${url.pathname}${url.search}`, {
        method,
        body,
        headers: [
          ['accept-encoding', 'identity'],
          ...Object.entries(headers).map(([name, value]) => [name, `${value}`]),
        ],
        redirect: 'manual',
        signal: signal ? AbortSignal.any([signal, late.signal]) : late.signal,
      });
      clearTimeout(timer);
      this.hasAnswered = true;
      return { status: response.status, text: await response.text() };
    } catch (error) {
      signal?.throwIfAborted();
      log(`reading ${url.pathname} again on a new connection: ${messageOf(error)}`);
      this.hasFailed = true;
      return undefined;
    } finally {
      clearTimeout(timer);
    }
  }
}
