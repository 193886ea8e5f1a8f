import { parseJson } from '../../../engine/values.ts';
import { withTimeout } from '../../../engine/wait.ts';

/** For each question that a join asks before it installs anything. */
export const ANSWER_WITHIN_MS = 8_000;
const LARGEST_ANSWER_BYTES = 1_000_000;

export interface Credentials {
  /** Left out only to fetch the CA itself, when nothing secret is sent. */
  ca?: string;
  cert?: string;
  key?: string;
  authorization?: string;
}

export interface Answer {
  status: number;
  text: string;
  /** The server's clock, in milliseconds. */
  time?: number;
}

/** One request to a k3s server. It never uses a proxy, since k3s is told not to use one for its server. */
export async function ask(
  server: string,
  path: string,
  { authorization, ...tls }: Credentials,
  signal: AbortSignal,
): Promise<Answer> {
  const { Client } = await import('undici/index.js');
  const connect = { ...tls, rejectUnauthorized: tls.ca !== undefined, timeout: ANSWER_WITHIN_MS };
  const client = new Client(server, { connect, maxResponseSize: LARGEST_ANSWER_BYTES });
  const deadline = withTimeout(ANSWER_WITHIN_MS, signal);
  // A request that is still connecting does not heed its signal.
  const giveUp = (): void => client.destroy(deadline.reason ?? null, () => {});
  deadline.addEventListener('abort', giveUp);
  try {
    const { statusCode, headers, body } = await client.request({ method: 'GET', path, headers: { authorization } });
    return { status: statusCode, text: await body.text(), time: Date.parse(String(headers.date)) || undefined };
  } finally {
    deadline.removeEventListener('abort', giveUp);
    giveUp();
  }
}

export function jsonOf<T>(answer: Answer | undefined): T | undefined {
  return answer?.status === 200 ? parseJson<T>(answer.text) : undefined;
}
