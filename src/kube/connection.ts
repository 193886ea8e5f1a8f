import { STATUS_CODES } from 'node:http';
import { setTimeout as delay } from 'node:timers/promises';
import type { Dispatcher } from 'undici/index.js';
import { codeOf, messageOf, SlipwayError } from '../engine/errors.ts';
import { log } from '../engine/log.ts';
import { parseJson } from '../engine/values.ts';
import { VERSION } from '../engine/version.ts';
import type { Context } from './context.ts';
import type { Credential } from './credential-plugin.ts';
import { CredentialCache, identityHeaders } from './credentials.ts';
import { describeEnd, endOf, renewalOf } from './expiry.ts';
import { type ClusterAccess, isLocalKubeconfig, loadKubeconfig } from './kubeconfig.ts';
import type { ServerRoute } from './route.ts';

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
    cause?: { message: string; fix?: string },
  ) {
    const [code, fix] =
      status === 401
        ? ['cluster-unauthorized', 'Renew the credentials in the kubeconfig, then run the same command.']
        : status === 403
          ? ['cluster-forbidden', 'Use a kubeconfig with cluster-admin rights, or mend the policy that it names.']
          : ['cluster-refused', 'Mend what the cluster reports, then run the same command.'];
    const refusal = `The cluster refused ${request} (${status} ${STATUS_CODES[status]}).`;
    super(code, cause ? `${cause.message} ${refusal}` : refusal, { evidence: detail, fix: cause?.fix ?? fix });
  }
}

export function hasStatus(error: unknown, ...statuses: number[]): boolean {
  return error instanceof ApiError && statuses.includes(error.status);
}

/** Authenticated HTTP to one API server. */
export class Connection {
  /** Set by the Lease, which refuses a write by throwing. */
  beforeWrite?: (request: RequestSpec) => Promise<void>;
  private hasAnswered = false;
  private lastFailure?: unknown;
  private recent?: RecentAnswers;

  private route?: { cert?: string; route: ServerRoute };
  readonly server: string;
  readonly context: string;

  private constructor(
    private readonly config: Context,
    private readonly credentials: CredentialCache,
    private readonly openRoute: (credential: Credential) => ServerRoute,
    /** The proxy, as messages name it. */
    private readonly proxy?: string,
  ) {
    [this.server, this.context] = [config.server, config.name];
  }

  static async open(access: ClusterAccess): Promise<Connection> {
    const [config, routes] = await Promise.all([loadKubeconfig(access), import('./route.ts')]);
    const { fields, file } = config.cluster;
    const server = new URL(config.server);
    // A cluster on this host is never behind the host's proxy, whatever address it has.
    const ofHost = isLocalKubeconfig(file) ? undefined : routes.proxyFromEnvironment(server);
    const proxy = fields['proxy-url'] ? { url: new URL(fields['proxy-url']), source: 'proxy-url' } : ofHost;
    const trust = {
      ca: config.ca,
      serverName: fields['tls-server-name'],
      insecure: fields['insecure-skip-tls-verify'],
    };
    const credentials = CredentialCache.of(config);
    // Before any request, whose deadline would run while the user signs in.
    await credentials.current();
    const openRoute = ({ cert, key }: Credential): ServerRoute =>
      new routes.ServerRoute(server, { ...trust, cert, key }, proxy?.url);
    return new Connection(config, credentials, openRoute, proxy && routes.describeProxy(proxy));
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
    const answer = parseJson<T>(await this.text(request));
    if (answer === undefined) throw this.noApi(`The answer to ${request.path} is not JSON.`);
    return answer;
  }

  /** For an answer that no cluster gives, such as a sign-in page or a dashboard. */
  noApi(evidence: string): SlipwayError {
    return new SlipwayError('cluster-unreachable', `${this.server} does not answer as a Kubernetes API does.`, {
      evidence,
      fix: `Check the server's address, port and path in ${this.config.cluster.file}.`,
    });
  }

  private async sendOnce(request: RequestSpec, mayRenew = true): Promise<Dispatcher.ResponseData['body']> {
    const { method = 'GET', path, query = {}, body, contentType, signal } = request;
    const url = new URL(`${this.server}${path}`);
    for (const [name, value] of Object.entries(query)) if (value !== undefined) url.searchParams.set(name, value);
    const credential = await this.credentials.current();
    // A new certificate needs new connections.
    if (!this.route || this.route.cert !== credential.cert)
      this.route = { cert: credential.cert, route: this.openRoute(credential) };
    const { statusCode, body: answer } = await this.route.route.request(url, {
      method,
      signal,
      headers: {
        'user-agent': `slipway/${VERSION}`,
        ...(body !== undefined && { 'content-type': contentType ?? 'application/json' }),
        ...identityHeaders(this.config, credential),
      },
      body: body === undefined ? undefined : JSON.stringify(body),
    });
    this.hasAnswered = true;
    if (method !== 'GET') log(`${method} ${url.pathname}${url.search}: ${statusCode}`);
    if (statusCode !== 401) this.credentials.noteAccepted();
    if (statusCode < 300) return answer;
    const said = await answer.text();
    if (statusCode === 401 && mayRenew && this.credentials.noteRefused(credential))
      return this.sendOnce(request, false);
    const status = parseJson<{ message?: string } | null>(said)?.message;
    const cause = this.causeOf(statusCode, status ?? said, credential, !!status);
    throw new ApiError(statusCode, status ?? said.slice(0, 500), `${method} ${path}`, cause);
  }

  /** What this end knows of a refusal, since the server says no more than "Unauthorized". */
  private causeOf(status: number, said: string, credential: Credential, isFromApi: boolean) {
    const { name, user, cluster } = this.config;
    const { origin } = this.credentials;
    if (/HTTP request to an HTTPS server/.test(said))
      return { message: `${this.server} takes only HTTPS.`, fix: `Begin the server with https:// in ${cluster.file}.` };
    if (this.proxy && !isFromApi) return { message: `The request went through ${this.proxy}.` };
    if (status !== 401) return undefined;
    if (origin) return { message: `The credentials of context ${name} came from ${origin}.` };
    const end = endOf(credential.cert);
    if (end && end.getTime() < Date.now())
      return {
        message: `The client certificate in ${user.file} ${describeEnd(end)}.`,
        fix: renewalOf(user.file, name),
      };
    const hasNone = !credential.cert && !identityHeaders(this.config, credential).authorization;
    return hasNone ? { message: `Context ${name} has no credentials for ${this.server}.` } : undefined;
  }

  private unreachable(error: unknown): SlipwayError {
    const { name, cluster } = this.config;
    const code = codeOf(error) ?? '';
    const renewal = isLocalKubeconfig(cluster.file)
      ? renewalOf(cluster.file, name)
      : 'k3s does so when it is restarted.';
    const [what, fix] =
      code === 'CERT_HAS_EXPIRED'
        ? ['shows a certificate that has expired', `Check this host's clock, or renew the certificate. ${renewal}`]
        : /CERT|SIGNATURE/.test(code)
          ? ['shows a certificate that is not trusted', `Check the server and its authority in ${cluster.file}.`]
          : [
              this.hasAnswered ? 'stopped answering' : 'does not answer',
              `Check that the cluster is running and can be reached from ${this.proxy ? 'that proxy' : 'here'}, then run the same command.`,
            ];
    const through = this.proxy ? ` through ${this.proxy}` : '';
    const bypass = this.proxy && !cluster.fields['proxy-url'] ? ' To go past the proxy, add the host to NO_PROXY.' : '';
    return new SlipwayError('cluster-unreachable', `The Kubernetes API at ${this.server} ${what}${through}.`, {
      evidence: messageOf(error) || code,
      fix: `${fix}${bypass}`,
    });
  }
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
