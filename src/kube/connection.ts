import { STATUS_CODES } from 'node:http';
import type { RequestOptions } from 'node:https';
import { setTimeout as delay } from 'node:timers/promises';
import type { Dispatcher } from 'undici/index.js';
import { codeOf, messageOf, SlipwayError } from '../engine/errors.ts';
import { log } from '../engine/log.ts';
import { secret } from '../engine/redact.ts';
import { parseJson } from '../engine/values.ts';
import { VERSION } from '../engine/version.ts';
import { withheldVariables } from '../host/environment.ts';
import { type ClusterAccess, loadKubeconfig } from './kubeconfig.ts';

const CONNECT_TIMEOUT_MS = 5_000;
const ANSWER_TIMEOUT_MS = 30_000;
/** Enough to ride out a restart of the API server. */
const RETRY_PAUSES_MS = [200, 500, 1_000, 2_000, 4_000, 4_000];

export interface RequestSpec {
  method?: Dispatcher.HttpMethod;
  path: string;
  query?: Record<string, string | undefined>;
  body?: unknown;
  contentType?: string;
  signal?: AbortSignal;
  /** For a request whose failure is itself the answer. */
  noRetry?: boolean;
}

/** The API server said no. */
export class ApiError extends SlipwayError {
  constructor(
    readonly status: number,
    readonly detail: string,
    request: string,
  ) {
    const [code, fix] =
      status === 401
        ? ['cluster-unauthorized', 'Renew the credentials in the kubeconfig, then run the same command.']
        : status === 403
          ? ['cluster-forbidden', 'Use a kubeconfig with cluster-admin rights, or mend the policy that it names.']
          : ['cluster-refused', 'Mend what the cluster reports, then run the same command.'];
    super(code, `The cluster refused ${request} (${status} ${STATUS_CODES[status]}).`, { evidence: detail, fix });
  }
}

export function hasStatus(error: unknown, ...statuses: number[]): boolean {
  return error instanceof ApiError && statuses.includes(error.status);
}

/** Authenticated HTTP to one API server. client-node only supplies the credentials, since its requests drop fields. */
export class Connection {
  /** Set by the Lease, which refuses a write by throwing. */
  beforeWrite?: (request: RequestSpec) => Promise<void>;
  private hasAnswered = false;
  private lastFailure?: unknown;
  private recent?: RecentAnswers;

  private constructor(
    readonly server: string,
    readonly context: string,
    private readonly dispatcher: Dispatcher,
    private readonly headers: () => Promise<Record<string, string>>,
  ) {}

  static async open(access: ClusterAccess): Promise<Connection> {
    const [config, { Agent, ProxyAgent }] = await Promise.all([loadKubeconfig(access), import('undici/index.js')]);
    const cluster = config.getCurrentCluster();
    const user = config.getCurrentUser();
    // client-node starts a plugin with this process's environment, and entries with no value take the secrets out of it.
    if (user?.exec) user.exec.env = [...withheldVariables().map((name) => ({ name })), ...(user.exec.env ?? [])];
    const credentials = async (): Promise<RequestOptions> => {
      const options: RequestOptions = { headers: {} };
      try {
        await config.applyToHTTPSOptions(options);
      } catch (error) {
        throw new SlipwayError(
          'cluster-unauthorized',
          `The credentials of context ${config.currentContext} cannot be had.`,
          {
            evidence: messageOf(error),
            fix: 'Make `kubectl get nodes` work with this context, then run the same command.',
          },
        );
      }
      return options;
    };
    const { ca, cert, key } = await credentials();
    const tls = { ca, cert, key, servername: cluster?.tlsServerName, rejectUnauthorized: !cluster?.skipTLSVerify };
    const timeouts = { headersTimeout: ANSWER_TIMEOUT_MS, bodyTimeout: 0 };
    const dispatcher = cluster?.proxyUrl
      ? new ProxyAgent({ uri: cluster.proxyUrl, requestTls: tls, ...timeouts })
      : new Agent({ connect: { ...tls, timeout: CONNECT_TIMEOUT_MS }, ...timeouts });

    const sendsHeaders = !!(user?.token || user?.exec || user?.authProvider || user?.username || user?.impersonateUser);
    return new Connection(cluster?.server ?? '', config.currentContext, dispatcher, async () => {
      if (!sendsHeaders) return {};
      // Asked each time, since a plugin's token can expire during a run.
      const { headers, auth } = await credentials();
      const all = { ...(auth && { Authorization: `Basic ${btoa(auth)}` }), ...headers } as Record<string, string>;
      secret(all.Authorization?.split(' ')[1] ?? '');
      return all;
    });
  }

  /** Until the signal fires, a read that was just made is not made again. */
  reuseAnswersUntil(firstChange: AbortSignal): void {
    this.recent ??= new RecentAnswers(firstChange);
  }

  /** The error for a deadline that passed while requests were unanswered, or were being tried again. */
  tooSlow(deadlineMs: number): SlipwayError {
    const seen = this.lastFailure instanceof ApiError ? this.lastFailure.detail : this.lastFailure;
    return this.unreachable(seen ?? `No answer came within ${deadlineMs / 1000} s.`);
  }

  /** The body of a successful answer, as a stream. */
  async send(request: RequestSpec): Promise<Dispatcher.ResponseData['body']> {
    for (let attempt = 0; ; attempt++) {
      try {
        if (request.method && request.method !== 'GET') await this.beforeWrite?.(request);
        return await this.sendOnce(request);
      } catch (error) {
        request.signal?.throwIfAborted();
        const passing = error instanceof SlipwayError ? hasStatus(error, 429, 500, 502, 503, 504) : this.hasAnswered;
        const pause = passing && !request.noRetry ? RETRY_PAUSES_MS[attempt] : undefined;
        if (pause === undefined) throw error instanceof SlipwayError ? error : this.unreachable(error);
        this.lastFailure = error;
        log(`retrying ${request.path}: ${messageOf(error)}`);
        await delay(pause, undefined, { signal: request.signal });
      }
    }
  }

  text(request: RequestSpec): Promise<string> {
    const { method = 'GET', path, query, noRetry } = request;
    const ask = async (): Promise<string> =>
      (await this.send(request)).text().catch((error) => {
        request.signal?.throwIfAborted();
        throw this.unreachable(error);
      });
    return this.recent && method === 'GET' && !noRetry ? this.recent.answer(JSON.stringify([path, query]), ask) : ask();
  }

  async json<T>(request: RequestSpec): Promise<T> {
    return JSON.parse(await this.text(request)) as T;
  }

  private async sendOnce({ method = 'GET', path, query = {}, body, contentType, signal }: RequestSpec) {
    const url = new URL(`${this.server.replace(/\/+$/, '')}${path}`);
    for (const [name, value] of Object.entries(query)) if (value !== undefined) url.searchParams.set(name, value);
    const response = await this.dispatcher.request({
      origin: url.origin,
      path: `${url.pathname}${url.search}`,
      method,
      signal,
      headers: {
        'user-agent': `slipway/${VERSION}`,
        ...(body !== undefined && { 'content-type': contentType ?? 'application/json' }),
        ...(await this.headers()),
      },
      body: body === undefined ? undefined : JSON.stringify(body),
    });
    this.hasAnswered = true;
    if (method !== 'GET') log(`${method} ${url.pathname}${url.search}: ${response.statusCode}`);
    if (response.statusCode < 300) return response.body;
    throw new ApiError(response.statusCode, statusMessage(await response.body.text()), `${method} ${path}`);
  }

  private unreachable(error: unknown): SlipwayError {
    const what = this.hasAnswered ? 'stopped answering' : 'does not answer';
    return new SlipwayError('cluster-unreachable', `The Kubernetes API at ${this.server} ${what}.`, {
      evidence: messageOf(error) || codeOf(error),
      fix: 'Check that the cluster is running and can be reached from here, then run the same command.',
    });
  }
}

function statusMessage(body: string): string {
  return parseJson<{ message?: string }>(body)?.message ?? body.slice(0, 500);
}

/** Short enough that nothing is reused across a prompt, and that a poll still sees what changes. */
const FRESH_MS = 2_000;

/** Lets the parts of a run that only looks each ask for what they need, at the cost of one request. */
class RecentAnswers {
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
